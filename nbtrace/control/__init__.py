"""Control flow: primitives whose rules differentiate their bodies."""
