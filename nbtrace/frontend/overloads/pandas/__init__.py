"""Tracers for a Series and a DataFrame. Importing this registers them, but not pandas itself."""

from nbtrace.frontend.overloads.pandas import calls  # noqa: F401
