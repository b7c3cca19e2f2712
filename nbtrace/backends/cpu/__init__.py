"""The CPU back end: loop IR to explicitly vectorised, threaded machine code."""
