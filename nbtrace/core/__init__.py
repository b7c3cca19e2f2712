"""Primitives, `bind` and its interpreters, nested containers, and errors."""
