"""Derivatives, `vmap`, the public loops, custom ops and the tape's manager."""
