"""Python's branches and loops, staged as one node each where values decide them."""
