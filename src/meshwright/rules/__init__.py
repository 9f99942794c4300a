"""One declarative rule per operator. The planner, the lowering and eager mode all read them."""

from meshwright.rules import (
    batched,
    elementwise,
    fused_attention,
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
    "fused_attention",
    "indexing",
    "layers",
    "losses",
    "products",
    "reductions",
    "shapes",
]
