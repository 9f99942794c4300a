"""Ranks simulated in one process, with no use of routes or transports."""

import itertools
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright.layout.layout import Layout, Split
from meshwright.layout.mesh import ProcessMesh
from meshwright.rules.call import Call, freeze
from meshwright.rules.choice import Cut, Sharded, Whole, carries, rule_for
from meshwright.rules.decompositions import decompose
from meshwright.rules.mutation import written
from meshwright.structure import find_arguments

REDUCE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def block(tensor, layout, place):
    """A rank's elements, found with `tensor_split` alone."""
    for dim, size in enumerate(layout.shape):
        keep = torch.ones(size, dtype=torch.bool)
        for split, axes in layout.factors:
            if split.dim == dim and size:
                digits = torch.arange(split.size)
                if split.sizes:
                    digits = digits.split(split.sizes)[layout.shard_index(place, axes)]
                for axis in () if split.sizes else axes:
                    digits = digits.tensor_split(layout.mesh.shape[axis])[place[axis]]
                rest = size // (split.outer * split.size)
                keep &= torch.isin(torch.arange(size) // rest % split.size, digits)
        tensor = tensor.index_select(dim, keep.nonzero().flatten())
    return tensor


def terms(tensor, op, count, generator, exact):
    """Unequal tensors whose reduction is `tensor`."""
    owner = torch.randint(count, tensor.shape, generator=generator)
    noise = torch.randint(0, 4, (count, *tensor.shape), generator=generator).to(tensor.dtype)
    if op != "sum":
        worse = torch.minimum if op == "max" else torch.maximum
        return [torch.where(owner == i, tensor, worse(tensor, noise[i])) for i in range(count)]
    if exact and tensor.is_floating_point():  # 2x, -x and 0, in turn
        weights = torch.tensor([2, -1, *[0] * (count - 2)], dtype=tensor.dtype)
        plain = ~(tensor.abs() < 1e6)
        return [
            torch.where(
                plain, torch.where(owner == i, tensor, 0), weights[(owner + i) % count] * tensor
            )
            for i in range(count)
        ]
    # Noise that cancels, wherever it does so without rounding away the value.
    cancels = tensor.dtype in (torch.float64, torch.int64, torch.int32) and tensor.abs() < 1e6
    noise = (
        (noise - noise.roll(1, 0)) * cancels if cancels is not False else torch.zeros_like(noise)
    )
    return [
        noise[i] + torch.where(owner == i, tensor, torch.zeros_like(tensor)) for i in range(count)
    ]


def scatter(tensor, layout, seed=0, exact=False):
    """Every rank's local tensor."""
    generator, parts = torch.Generator().manual_seed(seed), {(): tensor}
    for axis, op in layout.partial.items():
        count = layout.mesh.shape[axis]
        parts = {
            (*key, index): term
            for key, part in parts.items()
            for index, term in enumerate(terms(part, op, count, generator, exact))
        }
    places = map(layout.mesh.coordinate, layout.mesh.ranks)
    return {at: block(parts[tuple(at[a] for a in layout.partial)], layout, at) for at in places}


def assert_holds(pieces, layout, expected, **tolerances):
    """The ranks' tensors, reduced over the partial axes, are the blocks of `expected`."""
    pieces = dict(pieces)
    for axis, op in reversed(layout.partial.items()):
        for place in sorted(pieces):
            if place[axis]:
                first = (*place[:axis], 0, *place[axis + 1 :])
                pieces[first] = REDUCE[op](pieces[first], pieces.pop(place))
    for place, piece in pieces.items():
        torch.testing.assert_close(
            piece, block(expected, layout, place), equal_nan=True, **tolerances
        )


def options(rule):
    """Each label whole, each of its two-way factorings, and each way to carry a partial."""
    cuts = []
    for label in rule.labels:
        size = rule.sizes[label]
        factor = next((f for f in range(2, size) if size % f == 0), None)
        cuts += [Cut(label, 1, size)] if size else []
        cuts += [Cut(label, 1, factor), Cut(label, factor, size // factor)] if factor else []
    return [None, *cuts, *carries(rule)]


class EveryChoice(TorchDispatchMode):
    """Checks each operator under it: its decomposition, or its rule under every choice."""

    def __init__(self):
        super().__init__()
        self.seen, self.checked, self.without_rule = set(), set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            result = decompose(operator, args, kwargs)
        if result is not NotImplemented:
            return result
        result = operator(*args, **kwargs)
        key = operator, freeze((args, kwargs), lambda tensor: (tensor.shape, tensor.dtype))
        if key not in self.seen and not written(operator) and find_arguments(result, torch.Tensor):
            self.seen.add(key)
            self.check(
                Call(operator, args, kwargs, result),
                find_arguments((args, kwargs), torch.Tensor),
                result,
            )
        return result

    def check(self, call, tensors, result):
        rule = rule_for(call)
        (self.without_rule if isinstance(rule, Whole) else self.checked).add(call.name)
        each = options(rule)
        line, square = ProcessMesh([0, 1, 2]), ProcessMesh([[0, 1], [2, 3]])
        pairs = list(itertools.product(each, each))
        step = math.ceil(len(pairs) / 12) | 1
        for mesh, choice in [*((line, (o,)) for o in each), *((square, p) for p in pairs[::step])]:
            sharded = Sharded(rule, mesh, choice)
            if sharded.is_valid:
                try:
                    with torch.random.fork_rng([]):
                        run_choice(sharded, tensors, result)
                except Exception as error:
                    raise AssertionError(f"{call.operator} {call.args} under {choice}") from error


def run_choice(sharded, tensors, result):
    call = sharded.rule.call
    inputs = [
        scatter(t.detach(), at, seed)
        for seed, (t, at) in enumerate(zip(tensors, sharded.inputs, strict=True))
    ]
    outputs = {}
    for place in map(sharded.mesh.coordinate, sharded.mesh.ranks):
        local = sharded.localize(place, torch.device("cpu")).run(
            [pieces[place] for pieces in inputs]
        )
        outputs[place] = [local] if call.returns_one else local
    for index, layout in enumerate(sharded.outputs):
        if layout is not None:
            expected = result if call.returns_one else result[index]
            pieces = {place: local[index] for place, local in outputs.items()}
            if call.is_random or "empty" in call.name:
                assert all(piece.shape == layout.local_shape(at) for at, piece in pieces.items())
            else:
                assert_holds(pieces, layout, expected)


def random_layout(chance, mesh, shape, reductions=("sum", "max", "min")):
    def state():
        kind = chance.random()
        if kind < 0.25 or not shape:
            return chance.choice([None, *reductions[:1]]) if not shape else None
        if kind < 0.45 and reductions:
            return chance.choice(reductions)
        dim = chance.randrange(len(shape))
        divisors = [d for d in range(1, shape[dim] + 1) if shape[dim] % d == 0]
        if kind < 0.8 or not divisors:
            return Split(dim, 1, shape[dim])
        outer = chance.choice(divisors)
        return Split(
            dim, outer, chance.choice([d for d in divisors if shape[dim] // outer % d == 0])
        )

    while not (layout := Layout(mesh, shape, [state() for _ in mesh.shape])).is_valid:
        pass
    return layout
