"""The plug-in for `scipy.sparse`. Importing this package registers it."""

from nbtrace.frontend.overloads.sparse import building, calls, solving  # noqa: F401
