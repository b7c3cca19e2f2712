"""Reverse-mode differentiation, of running code and of graphs."""
