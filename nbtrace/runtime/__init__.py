"""Compiled programs at run time: compiling, calling, differentiating and threads."""
