"""Python as people write it: statements, builtins and calls, as converted code reaches them."""
