"""The CUDA back end: schedule the loop IR for a GPU, print it as numba CUDA Python, and run it."""
