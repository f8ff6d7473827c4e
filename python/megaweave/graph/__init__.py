"""Building megakernels from nodes, and running them on torch tensors."""

from megaweave.graph._builder import Value
from megaweave.graph._nodes import Adapter, Graph, MhcState, Routing
from megaweave.graph._program import Program

__all__ = ["Adapter", "Graph", "MhcState", "Program", "Routing", "Value"]
