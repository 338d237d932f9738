"""The parts of training that load Numba. A task imports them as it runs, so that the driver never does."""
