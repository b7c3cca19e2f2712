"""The intermediate representation.

The names exported here are the stable helpers for writing passes. The submodules are internal.
"""

from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ir.rewriting import Builder, literal, match, rewrite

__all__ = ["Builder", "Graph", "Node", "Value", "literal", "match", "rewrite"]
