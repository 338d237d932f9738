"""Running tasks on Dask: the memory budget, the worker pool, the routine that runs a bag, retries and resuming."""
