"""Plain functions over one partition. Nothing here knows where it runs, so nothing imports Dask."""
