"""The dataset on disk: shards, receipts and the manifest."""
