"""From a source to partitions, and from a partition to Arrow batches of bounded bytes."""
