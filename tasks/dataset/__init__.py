"""Stage 6, the dataset on disk: shards, receipts and the manifest."""
