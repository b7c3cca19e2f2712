"""Compiled functions as PyTorch and numba call them."""
