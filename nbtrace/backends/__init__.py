"""Back ends: what runs an optimised graph."""
