"""The eager distributed tensor."""

from meshwright.tensor import dispatch  # gives DistTensor its operators

__all__ = ["dispatch"]
