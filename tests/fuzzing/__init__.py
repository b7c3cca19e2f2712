"""Differential fuzzing: generate NumPy programs, and run each in ways that must agree.

`generator` draws a program from `statements` or `degenerate`, and `inputs`. `checks` runs it in
several `ways`, and holds the `derivatives` of its `loss` against `differences`. `envelope` says how
far rounding can move a result, `fences` makes a stray access crash, and `workers` reports a crash
or a hang.
"""
