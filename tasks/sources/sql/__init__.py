"""SQL databases: a query as a stream of records, and a table on a server as ranges of its key."""
