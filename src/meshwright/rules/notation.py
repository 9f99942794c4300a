"""A rule from the text that a user writes, such as `"m k, k n -> m n"`."""

from __future__ import annotations

from meshwright.errors import LayoutError
from meshwright.layout.placements import Partial
from meshwright.rules.call import Call, Operand
from meshwright.rules.rule import Builder, Dimension, Rule, numbered

_EXAMPLE = 'Label the dimensions of each tensor, as in "m k, k n -> m n".'


def parse_rule(notation: str, reduced: str, reduction: str) -> Builder:
    sides = [[part.split() for part in side.split(",")] for side in str(notation).split("->")]
    words = [word for side in sides for part in side for word in part[part[:1] == ["..."] :]]
    if len(sides) != 2 or not all(word.isidentifier() for word in words):
        raise LayoutError(f"{notation!r} is not a rule.\n{_EXAMPLE}")
    for part in *sides[0], *sides[1]:
        if len(set(part) - {"_"}) < len(part) - part.count("_"):
            raise LayoutError(f"{notation!r} repeats a label within a tensor.\nWrite _ for those.")
    for label in reduced.split():
        if label not in words:
            raise LayoutError(
                f"reduced names {label!r}, which {notation!r} lacks.\nUse its labels."
            )
    Partial(reduction)

    def build(call: Call) -> Rule:
        tensors, parts = [*call.inputs, *call.outputs], [*sides[0], *sides[1]]
        counts = len(call.inputs), len(call.outputs)
        if counts != tuple(map(len, sides)) or not all(map(_fits, parts, tensors)):
            shapes = [[t and t.shape for t in side] for side in (call.inputs, call.outputs)]
            raise LayoutError(
                f"The rule {notation!r} does not fit {call.name}, which takes tensors of shapes "
                f"{shapes[0]} and returns {shapes[1]}.\n{_EXAMPLE}"
            )
        leading = numbered(max(tensor.ndim for tensor in tensors if tensor), "...")
        dims = [_dimensions(part, leading) for part in parts]
        built = Rule(
            call, dims[: counts[0]], dims[counts[0] :], reduced=reduced.split(), reduction=reduction
        )
        for labels, tensor in zip(dims, tensors, strict=True):
            for label, size in zip(
                labels[::-1], tensor.shape[::-1] if tensor else (), strict=False
            ):
                if isinstance(label, str) and size not in (1, built.sizes[label]):
                    raise LayoutError(
                        f"In {notation!r}, {label} is {built.sizes[label]} in one tensor of "
                        f"{call.name} and {size} in another.\nGive unlike dimensions unlike labels."
                    )
        return built

    return build


def _fits(words: list[str], tensor: Operand | None) -> bool:
    if words[:1] == ["..."]:
        return tensor is None or tensor.ndim >= len(words) - 1
    return tensor is None or tensor.ndim == len(words)


def _dimensions(words: list[str], leading: list[str]) -> list[Dimension]:
    labels = [*leading, *words[1:]] if words[:1] == ["..."] else words
    return [None if label == "_" else label for label in labels]
