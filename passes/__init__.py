"""The passes: functions from graph to graph, one to a file.

`default_pipeline` is stable. The submodules are internal.
"""

if __name__ != "nbtrace.passes":
    raise ImportError("this folder is the package nbtrace.passes: import it by that name")

from nbtrace.passes.pipeline import default_pipeline

__all__ = ["default_pipeline"]
