"""Stage 1, the source: from files or a stream of records to partitions, and from a partition to raw batches.

`protocol` says what a file format and a record stream must provide, and lists the streams. `config.formats` lists the
formats.
"""
