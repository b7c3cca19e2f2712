"""Find a function's source, and rewrite its syntax tree to call hooks."""
