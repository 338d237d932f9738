"""Running tasks on Dask: the memory budget, the worker pool, and the routine that runs a bag and retries it."""
