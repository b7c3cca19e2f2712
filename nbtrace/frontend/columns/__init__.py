"""pandas' Series and DataFrame. Nothing here imports pandas: only its objects lead here."""

from nbtrace.frontend.columns import calls  # noqa: F401
