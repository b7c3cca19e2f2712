"""A GPU for tests, under the name of NVIDIA's driver.

`driver.py` answers the calls that NVIDIA's own bindings make. `kernels.py` compiles numba-cuda's
NVVM IR for the host, and `threads.c` runs it with barriers and shuffles, and watches for races.
"""
