"""Views, and operators that only move elements."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from meshwright.errors import OperatorError
from meshwright.rules import bodies
from meshwright.rules.call import Call, Local
from meshwright.rules.rule import (
    Block,
    Dimension,
    Rule,
    aten,
    except_along,
    numbered,
    rule,
    shaped,
    wrap,
)

SELF = ["self"]


@rule("alias detach lift_fresh lift_fresh_copy")
def same(call: Call) -> Rule:
    return except_along(call, [], linear=SELF)


@rule("_conj _neg_view")
def lazy_sign(call: Call) -> Rule:
    """Computed at once: below the dispatcher, nothing would honour the lazy flag."""
    if not call.inputs:
        return Rule(call, {}, [])  # of a number
    eager = aten.conj_physical.default if call.name == "_conj" else aten.neg.default
    return except_along(call, [], local=lambda _: Local(eager, call.args, {}))


@rule(aten.view.default, "_unsafe_view _reshape_alias squeeze unsqueeze")
def reshape(call: Call) -> Rule:
    """Dimensions i and j share the factor from lcm(A[i], B[j]) to gcd(A[i+1], B[j+1]).

    A and B are the running products of the two shapes.
    """
    source = call["self"]
    shapes = source.shape, call.output.shape
    before, after = (list(itertools.accumulate(s, operator.mul, initial=1)) for s in shapes)
    shared: dict[str, tuple[int, int, int, int]] = {}
    for i, j in itertools.product(range(source.ndim), range(call.output.ndim)):
        low, high = math.lcm(before[i], after[j]), math.gcd(before[i + 1], after[j + 1])
        if source.numel and high > low and high % low == 0:
            shared[f"f{len(shared)}"] = i, j, low, high

    def dimensions(side: int, products: list[int]) -> list[Dimension]:
        parts: list[list[str | int]] = [[] for _ in products[1:]]
        reached = products[:-1]
        for label, found in shared.items():
            dim, (low, high) = found[side], found[2:]
            parts[dim] += [low // reached[dim], label]
            reached[dim] = high
        ends = zip(parts, products[1:], reached, strict=True)
        return [(*part, end // at) if part else None for part, end, at in ends]

    return Rule(
        call,
        {"self": dimensions(0, before)},
        [dimensions(1, after)],
        sizes={label: high // low for label, (_, _, low, high) in shared.items()},
        linear=SELF,
        # A local tensor need not have the strides that made the global one a view.
        local=lambda block: Local(aten.reshape.default, (source, list(block.output_shape())), {}),
    )


def permutation(call: Call) -> list[int]:
    """For `t`, `transpose` and `permute`: the source of each dimension of the result."""
    order = list(range(call.output.ndim))
    if call.name == "permute":
        return wrap(call["dims"], len(order))
    if order:
        first, second = call.get("dim0", 0), call.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


@rule("t transpose permute")
def permute(call: Call) -> Rule:
    labels = numbered(call.output.ndim)
    return Rule(call, [labels], [[labels[dim] for dim in permutation(call)]], linear=SELF)


@rule("expand")
def expand(call: Call) -> Rule:
    return except_along(call, [], linear=SELF, local=shaped(call))


@rule("repeat")
def repeat(call: Call) -> Rule:
    labels = numbered(call.output.ndim)
    sizes = [*[1] * len(labels), *call["self"].shape][-len(labels) :]
    tiled = [(count, label) for count, label in zip(call["repeats"], labels, strict=True)]
    known = dict(zip(labels, sizes, strict=True))
    kept = [
        entry if dim >= len(labels) - call["self"].ndim else None for dim, entry in enumerate(tiled)
    ]
    return Rule(call, [labels], [kept], sizes=known, linear=SELF)


def _with(labels: Sequence[Dimension], dim: int, entry: Dimension) -> list[Dimension]:
    return [entry if at == dim else label for at, label in enumerate(labels)]


@rule("slice slice_backward slice_scatter")
def slice_(call: Call) -> Rule:
    """One of several equal parts, such as Q of a fused QKV, may itself be split."""
    part = call.output if call.name == "slice" else call.get("src") or call["grad_output"]
    shape = call["self"].shape if call.name == "slice" else call.output.shape
    (dim,) = wrap(call["dim"], len(shape))
    start, _, step = slice(call["start"], call["end"], call["step"]).indices(shape[dim])
    length = part.shape[dim]
    is_part = step == 1 and length > 0 and shape[dim] % length == 0 and start % length == 0
    labels = numbered(len(shape))
    small = _with(labels, dim, "part" if is_part else None)
    large = _with(labels, dim, (shape[dim] // length, "part") if is_part else None)

    def local(block: Block) -> Local:
        changes: dict[str, object] = {}
        if is_part and block.is_split("part"):
            first = start // length * block.size("part")
            changes = {"start": first, "end": first + block.size("part")}
        if call.name == "slice_backward":
            changes["input_sizes"] = list(block.output_shape())
        return call.local(**changes)

    inputs = {"self": large, "src": small, "grad_output": small}
    result = small if call.name == "slice" else large
    return Rule(call, inputs, [result], linear=["self src grad_output"], local=local)


@rule("split unsafe_split split_with_sizes unsafe_split_with_sizes cat")
def equal_parts(call: Call) -> Rule | None:
    joins = call.name == "cat"
    parts = call.inputs if joins else [output for output in call.outputs if output]
    (dim,) = wrap(call["dim"], call.output.ndim)
    # `cat` skips empty vectors, whatever the shape of the others.
    counted = [part for part in parts if part.shape != (0,) or call.output.ndim == 1]
    if not counted:
        return None
    equal = len({part.shape[dim] for part in counted}) == 1
    labels = numbered(call.output.ndim)
    small = _with(labels, dim, "part" if equal else None)
    large = _with(labels, dim, (len(counted), "part") if equal else None)
    if joins:
        inputs = [small if part in counted else [] for part in parts]
        return Rule(call, inputs, [large], linear=["tensors"])

    def local(block: Block) -> Local:
        sizes = [block.output_shape(part.index)[dim] for part in parts]
        return Local(aten.split_with_sizes.default, (call["self"], sizes, dim), {})

    return Rule(call, [large], [small] * len(parts), linear=SELF, local=local)


@rule("select unbind select_backward select_scatter stack")
def one_dimension_fewer(call: Call) -> Rule:
    takes = call.name in ("select", "unbind")
    ndim = call["self"].ndim if takes else call.output.ndim
    (dim,) = wrap(call["dim"], ndim)
    large = _with(numbered(ndim), dim, None)
    small = large[:dim] + large[dim + 1 :]
    inputs = {"self": large, "src": small, "grad_output": small, "tensors": small}
    return Rule(
        call,
        inputs,
        [small if takes else large] * len(call.outputs),
        linear=[" ".join(inputs)],
        local=shaped(call, "input_sizes") if call.name == "select_backward" else None,
    )


@rule("diagonal diagonal_scatter")
def diagonal(call: Call) -> Rule:
    ndim = call["self"].ndim
    crossed = wrap([call["dim1"], call["dim2"]], ndim)
    square = [None if dim in crossed else label for dim, label in enumerate(numbered(ndim))]
    line = [*filter(None, square), None]
    result = line if call.name == "diagonal" else square
    return Rule(call, {"self": square, "src": line}, [result], linear=["self src"])


@rule("constant_pad_nd")
def pad(call: Call) -> Rule:
    padded = {-1 - position // 2 for position, amount in enumerate(call["pad"]) if amount}
    return except_along(call, padded, linear=["self value"])


@rule("flip roll")
def reorder(call: Call) -> Rule:
    return except_along(call, call["dims"] or range(call.output.ndim), linear=SELF)


@rule("tril triu")
def triangle(call: Call) -> Rule:
    return except_along(call, [-2, -1], linear=SELF)


@rule("view_as_real view_as_complex")
def complex_view(call: Call) -> Rule:
    labels = numbered(min(call["self"].ndim, call.output.ndim))
    pairs = [*labels, None]
    if call.name == "view_as_real":
        return Rule(call, [labels], [pairs])
    return Rule(call, [pairs], [labels], local=lambda _: call.local().through(bodies.dense))


@rule("as_strided")
def as_strided(call: Call) -> Rule:
    source, offset = call["self"], call["storage_offset"]
    if not bodies.is_dense(source):
        raise OperatorError(
            f"as_strided reads memory that a tensor with shape {source.shape} and strides "
            f"{source.strides} does not own.\nCall it on the base tensor, or on a contiguous copy."
        )
    skip = 0 if offset is None else offset - source.offset
    view = Local(bodies.strided_view, (source, call["size"], call["stride"], skip), {})
    return Rule(call, {}, [], local=lambda _: view.through(bodies.restrided, [source.strides]))
