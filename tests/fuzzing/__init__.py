"""Differential fuzzing: generate NumPy programs, and run each in ways that must agree.

`generator` draws a program from `statements` and `inputs`. `checks` runs it, `envelope` says how
far rounding can move a result, and `fences` makes a stray access crash.
"""
