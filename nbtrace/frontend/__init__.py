"""What users touch: traced arrays, the NumPy functions on them, `trace` and the transforms."""
