"""PyTorch's operator database against us: `python -m tests.tensor.operator_database [NAME ...]`.

Each sample runs on three real ranks with its tensors split evenly or unevenly, partial, or mixed,
and is compared with plain PyTorch, forward and backward.
"""

import collections
import functools
import itertools
import pickle
import random
import sys
import warnings
from unittest import mock

import cloudpickle
import torch

import meshwright as mw
from meshwright.comm import job
from meshwright.comm.pool import RankPool
from meshwright.layout.layout import Layout, Split
from meshwright.structure import find_arguments, map_arguments
from meshwright.tensor import dispatch, lists
from meshwright.tensor.dist_tensor import from_piece
from tests.support.simulation import scatter

SAMPLES = 8
STYLES = ("split", "uneven", "partial", "mixed")
# These return whatever the memory held.
UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
# From best to worst. An entry is counted under the worst that any of its samples gave.
VERDICTS = ("inapplicable", "native", "decomposed", "gathered", "refused", "crashed", "wrong")


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {".".join(filter(None, [op.name, op.variant_test_name])): op for op in op_db}


def distribute(tensor, style, chance):
    mesh = mw.ProcessMesh(list(range(mw.world_size())))
    if style == "mixed":
        style = chance.choice([*STYLES[:3], "replicated", "plain"])
    if tensor.layout != torch.strided or style == "plain":
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    state = None
    if style == "partial":
        state = "sum" if tensor.is_complex() else chance.choice(["sum", "sum", "max", "min"])
    elif style != "replicated" and tensor.ndim:
        dim = chance.randrange(tensor.ndim)
        size = tensor.shape[dim]
        ends = [0, *sorted(chance.randint(0, size) for _ in mesh.ranks[1:]), size]
        sizes = tuple(stop - start for start, stop in itertools.pairwise(ends))
        state = Split(dim, 1, size, sizes if style == "uneven" else None)
    layout = Layout(mesh, tensor.shape, [state])
    # Exact terms: a rounding error would move ties, and the edges of `floor` and of domains.
    pieces = scatter(tensor.detach().resolve_conj(), layout, chance.randrange(99), exact=True)
    return from_piece(pieces[(mw.rank(),)].clone(), layout).requires_grad_(tensor.requires_grad)


def evaluate(function, arguments, backward):
    """The results and the gradients, as plain tensors."""
    first, args, kwargs = arguments
    torch.manual_seed(0)
    results = function(first, *args, **kwargs)
    leaves = [tensor for tensor in find_arguments(arguments, torch.Tensor) if tensor.requires_grad]
    trained = [
        r
        for r in find_arguments(results, torch.Tensor)
        if r.requires_grad and r.layout == torch.strided
    ]
    gradients = None
    if backward and trained:
        seeds = [torch.linspace(0.5, 1.5, r.numel()).view(r.shape).to(r.dtype) for r in trained]
        gradients = torch.autograd.grad(trained, leaves, seeds, allow_unused=True)
    return map_arguments(
        (results, gradients), torch.Tensor, lambda t: mw.unshard_dtensor(t.detach())
    )


def in_place(variant):
    def function(first, *args, **kwargs):
        target = first.clone()
        variant(target, *args, **kwargs)
        return target

    return function


def copy_of(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class Watch(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes whether a plain run draws random numbers."""

    draws = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        before = torch.get_rng_state()
        result = operator(*args, **kwargs or {})
        self.draws |= not torch.equal(before, torch.get_rng_state())
        return result


def judge(entry, function, arguments, style, chance, routes):
    """A verdict on one sample in one style, and what went wrong if anything did."""
    backward = entry.supports_autograd
    try:
        with Watch() as watch:
            evaluate(function, map_arguments(arguments, torch.Tensor, copy_of), False)
        expected = evaluate(function, map_arguments(arguments, torch.Tensor, copy_of), backward)
    except Exception:
        return "inapplicable", ""
    given = map_arguments(arguments, torch.Tensor, lambda t: distribute(t, style, chance))
    if not find_arguments(given, mw.DistTensor):
        return "inapplicable", ""
    transport = job.current().transport
    routes.clear()
    try:
        with transport.together():
            actual = evaluate(function, given, backward)
            transport.barrier()
    except Exception as error:
        is_clear = isinstance(error, mw.OperatorError)
        return "refused" if is_clear else "crashed", f"{type(error).__name__}: {error}"
    if watch.draws or entry.name in UNINITIALISED:
        actual, expected = map_arguments(
            (actual, expected), torch.Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype)
        )
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return "wrong", str(error)
    return (route := max([*routes, "native"], key=VERDICTS.index)), " ".join(sorted(routes[route]))


def check(name, samples=SAMPLES):
    """The worst verdict on an entry, over all ranks."""
    entry, chance, routes = entries()[name], random.Random(name), collections.defaultdict(set)
    supported = entry.supported_dtypes("cpu")
    kinds = torch.float64, torch.float32, torch.complex128, torch.int64
    dtype = next((kind for kind in kinds if kind in supported), None)
    if dtype is None:
        return "inapplicable", ""
    grad = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    random.seed(0)
    found = list(itertools.islice(entry.sample_inputs("cpu", dtype, requires_grad=grad), 200))

    # Some entries order their samples by a set, which differs between processes.
    picked = [(s.input, s.args, s.kwargs) for s in chance.sample(found, min(samples, len(found)))]
    picked = pickle.loads(job.current().transport.broadcast(cloudpickle.dumps(picked), "samples"))

    def noting(route, function):
        def noted(*args):
            result = function(*args)
            if result is not NotImplemented:
                routes[route].add(args[0].overloadpacket.__name__)
            return result

        return noted

    worst = "inapplicable", "it has no tensor argument, or fails in one process"
    dispatch.forget()
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(dispatch, "run_gathered", noting("gathered", dispatch.run_gathered)),
        mock.patch.object(lists, "run_gathered", noting("gathered", lists.run_gathered)),
        mock.patch.object(dispatch, "decompose", noting("decomposed", dispatch.decompose)),
    ):
        variants = filter(
            None, [entry.op, entry.inplace_variant and in_place(entry.inplace_variant)]
        )
        for function, sample, style in itertools.product(variants, picked, STYLES):
            verdict, detail = judge(entry, function, sample, style, chance, routes)
            if function is not entry.op and verdict in VERDICTS[:4]:
                continue  # of the variant in place, only a failure counts
            if VERDICTS.index(verdict) > VERDICTS.index(worst[0]):
                shapes = map_arguments(sample, torch.Tensor, lambda t: list(t.shape))
                worst = verdict, f"{detail} ({style}, {shapes})"
    dispatch.forget()
    everyone = job.current().transport.gather_objects(worst, "verdicts")
    return max(everyone, key=lambda pair: VERDICTS.index(pair[0]))


def main(names):
    from tests.tensor import operator_database as module  # importable by the ranks, unlike __main__

    counts, pool = collections.Counter(), RankPool(3)
    for name in names or pool.run(lambda: list(module.entries()))[0]:
        try:
            verdict, detail = pool.run(module.check, name)[0]
        except mw.RankError as error:
            verdict, detail, pool = "crashed", str(error)[-600:], RankPool(3)
        counts[verdict] += 1
        if verdict not in ("native", "decomposed"):
            print(f"{verdict} {name}: {' '.join(detail.split())}", flush=True)
    pool.close()
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
    return counts["wrong"] + counts["crashed"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
