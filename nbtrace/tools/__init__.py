"""Tools that look inside compiled functions."""
