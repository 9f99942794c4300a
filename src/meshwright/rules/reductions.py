"""Reductions, and operators that work along one dimension."""

from __future__ import annotations

import torch

from meshwright.rules.call import Call
from meshwright.rules.rule import Dimension, Rule, except_along, numbered, rule, wrap

# The others, such as `argmax` and `prod`, need what they reduce whole.
_PARTIAL = {
    "sum": "sum",
    "mean": "sum",
    "nansum": "sum",
    "count_nonzero": "sum",
    "amax": "max",
    "amin": "min",
    "max": "max",
    "min": "min",
    "any": "max",
    "all": "min",
}


@rule(torch.Tag.reduction, "sum mean amax amin max min any all median nanmedian mode kthvalue")
def reduction(call: Call) -> Rule | None:
    source = call["self"]
    if call.get("other") is not None:
        return except_along(call, [])
    dim = call.get("dim")
    if dim == [] and call.name in ("any", "all"):
        return None  # here alone, an empty list means no dimension and not all of them
    dims = range(source.ndim) if dim is None or dim == [] else wrap(dim, source.ndim)
    labels = numbered(source.ndim)
    result: list[Dimension] = [
        None if at in dims else label
        for at, label in enumerate(labels)
        if at not in dims or call.output.ndim == source.ndim
    ]
    combines = call.name in _PARTIAL and len(call.outputs) == 1
    if call.name in ("any", "all") and call.output.dtype != torch.bool:
        combines = False
    reduced = [label for at, label in enumerate(labels) if at in dims and combines]
    return Rule(
        call,
        [labels],
        [result] * len(call.outputs),
        reduced=reduced,
        reduction=_PARTIAL.get(call.name, "sum"),
        averaged=reduced if call.name == "mean" else [],
        linear=["self"] if call.name in ("sum", "mean") else [],
    )


@rule(
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data",
    "cumsum cumprod cummax cummin logcumsumexp sort topk glu glu_backward",
)
def along_one_dimension(call: Call) -> Rule:
    return except_along(call, call["dim"])
