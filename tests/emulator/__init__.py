"""A GPU for tests, under the name of NVIDIA's driver.

`driver.py` answers the calls that NVIDIA's own bindings make. `ptx.py` translates a kernel to C,
and `threads.c` runs that with barriers and shuffles, and watches for races.
"""
