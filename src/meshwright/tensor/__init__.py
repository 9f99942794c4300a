"""The eager distributed tensor."""

from meshwright.tensor import dispatch, resharding  # these complete the class

__all__ = ["dispatch", "resharding"]
