"""The eager distributed tensor."""

from meshwright.tensor import creation, dispatch, resharding  # these complete the class

__all__ = ["creation", "dispatch", "resharding"]
