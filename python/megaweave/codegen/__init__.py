"""Writes source that can be read, compared and pinned. Importing this does not import torch."""

from ._expand import Expansion, expand_function
from ._models import generate_model, load_model

__all__ = ["Expansion", "expand_function", "generate_model", "load_model"]
