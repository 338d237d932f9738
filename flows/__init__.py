"""Dask: the cluster, the routine that runs a bag on it, and one module for each flow."""
