"""One declarative rule per operator. The planner, the lowering and eager mode all read them."""

from meshwright.rules import (
    batched,
    elementwise,
    indexing,
    layers,
    losses,
    products,
    reductions,
    shapes,
)

__all__ = [
    "batched",
    "elementwise",
    "indexing",
    "layers",
    "losses",
    "products",
    "reductions",
    "shapes",
]
