"""What converted code does at each call, attribute and operator."""
