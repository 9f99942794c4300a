"""Every rule under every choice, against plain PyTorch in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from meshwright.rules.rule import aten
from tests.support import models
from tests.support.simulation import EveryChoice


def data(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def indices(limit, *shape):
    return torch.randint(limit, shape)


def batch_norm(training):
    statistics = torch.randn(4).double(), torch.rand(4).double() + 0.5
    return F.batch_norm(data(2, 4, 5), *statistics, data(4), data(4), training), *statistics


def attention(**options):
    query, key, value = data(2, 4, 5, 3), data(2, 2, 5, 3), data(2, 2, 5, 3)
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)


def ignored(*shape):
    return indices(4, *shape).masked_fill(torch.rand(shape) < 0.4, -100)


CASES = {
    "broadcasting": lambda: (data(4, 1, 5) * data(2, 1) + data(5) - 3) / data(1, 1, 1) + data(),
    "where": lambda: torch.where(data(4, 5) > 0, data(5), data(4, 1)).masked_fill(data(5) > 0, 0),
    "casts": lambda: (
        data(4, 5).float().double(),
        data(4, 5).long(),
        data(4).div(2, rounding_mode="floor"),
    ),
    "factories": lambda: (
        torch.full((4, 5), 2.0),
        data(2).new_ones(4, 2),
        torch.rand(4),
        torch.ones_like(data(5)),
    ),
    "random": lambda: (torch.bernoulli(data(4, 5).sigmoid()), torch.randn_like(data(4))),
    "permutations": lambda: data(2, 4, 5).permute(2, 0, 1).transpose(0, -1)[0].t(),
    "expand and repeat": lambda: data(4, 1, 5).expand(2, -1, 4, -1).repeat(2, 1, 2, 1, 3),
    "slices": lambda: (
        data(4, 12)[:, 4:8],
        data(4, 12)[1:, ::2],
        data(4, 12)[:, -6:],
        data(4, 5)[:, 2],
    ),
    "scatters of slices": lambda: (
        data(4, 12).slice_scatter(data(4, 4), 1, 8).select_scatter(data(12), 0, 1)
    ),
    "splits": lambda: (
        *data(4, 12).split(4, 1),
        *data(5, 7).split([3, 4], -1),
        *data(2, 5).unbind(),
    ),
    "joins": lambda: (
        torch.cat([data(4, 5), data(0), data(4, 5)], 1),
        torch.cat([data(2, 5), data(3, 5)]),
        torch.stack([data(4, 5)] * 2, 1),
    ),
    "reorderings": lambda: F.pad(data(4, 2, 5).flip(1).roll(2, -1).tril(), (1, 2, 0, 0), value=1.5),
    "complex": lambda: torch.view_as_real(torch.view_as_complex(data(4, 5, 2)).clone()),
    "strided views": lambda: F.adaptive_avg_pool1d(data(2, 5, 4).transpose(1, 2), 1),
    "diagonals": lambda: data(4, 5, 4).diagonal_scatter(data(5, 3), 1, 0, 2).diagonal(0, 1, 2),
    "batches of matrices": lambda: torch.linalg.matrix_exp(data(2, 5, 3, 3)).detach(),
    "transforms": lambda: torch.fft.irfft(torch.fft.rfft(data(2, 5, 6).detach(), dim=1), dim=1),
    "sampling": lambda: F.grid_sample(data(4, 2, 3, 3), data(4, 2, 2, 2), align_corners=True),
    "lookups": lambda: torch.bucketize(data(4, 5), torch.tensor([-1.0, 0, 1]).double()),
    "added vector product": lambda: torch.addmv(data(4), data(4, 5), data(5)),
    "sums": lambda: (
        data(5, 2, 4).sum((0, 2)),
        data(5, 2).mean(),
        data(5, 4).mean(0, keepdim=True),
    ),
    "extremes": lambda: (
        data(5, 2).amax(1),
        data(2, 5).min(),
        data(5, 4).max(0)[0],
        data(5, 4).argmax(1),
    ),
    "logic": lambda: ((data(2, 5) > 1).any(0), (data(2, 5) > -1).all()),
    "statistics": lambda: (
        data(5, 4).var(1),
        data(5, 4).logsumexp(0),
        data(5, 2).norm(),
        data(5, 2).norm(math.inf, 1),
    ),
    "along a dimension": lambda: data(4, 5, 2).softmax(1).cumsum(0).log_softmax(-1).topk(2, 1)[0],
    "products": lambda: (
        torch.addmm(data(5), data(4, 7), data(7, 5), beta=2),
        data(4, 2) @ data(2),
        data(5) @ data(5),
    ),
    "batched products": lambda: (
        torch.baddbmm(data(1, 4, 1), data(2, 4, 6), data(2, 6, 5)) @ data(2, 5, 2)
    ),
    "causal attention": lambda: attention(is_causal=True),
    "masked attention": lambda: (
        attention(attn_mask=torch.randn(2, 1, 5, 5).double()),
        attention(attn_mask=torch.randn(5, 5).double()),
    ),
    "convolution": lambda: F.conv2d(
        data(2, 4, 5, 5), data(5, 4, 3, 3), data(5), stride=2, padding=1
    ),
    "grouped convolution": lambda: F.conv1d(data(2, 8, 5), data(12, 2, 3), data(12), groups=4),
    "transposed convolution": lambda: (
        F.conv_transpose1d(data(2, 4, 5), data(4, 5, 3), data(5)),
        F.conv_transpose1d(data(2, 4, 5), data(4, 3, 3), groups=2),
    ),
    "layer norm": lambda: F.layer_norm(data(2, 5, 4), [4], data(4), data(4)),
    "group norm": lambda: F.group_norm(data(2, 8, 5), 4, data(8), data(8)),
    "batch norm": lambda: (*batch_norm(True), *batch_norm(False)),
    "pooling": lambda: F.adaptive_avg_pool2d(
        F.avg_pool2d(F.max_pool2d(data(2, 4, 9, 9), 2), 2, 1), 2
    ),
    "resampling": lambda: F.interpolate(
        F.pad(data(2, 4, 3, 3), [1] * 4, "reflect"), 7, mode="bilinear"
    ),
    "embedding": lambda: F.embedding(indices(7, 2, 5), data(7, 4), padding_idx=3),
    "embedding by frequency": lambda: F.embedding(
        indices(3, 2, 5), data(7, 4), scale_grad_by_freq=True
    ),
    "indexing": lambda: (
        data(4, 5, 2)[:, indices(5, 2, 4)],
        data(4, 5, 2)[indices(4, 5), :, indices(2, 1)],
    ),
    "writing by index": lambda: data(5, 4).index_put([torch.tensor([3, 0])], data(4)),
    "adding by element": lambda: data(4, 5).scatter_add(-1, indices(5, 4, 7), data(4, 7)),
    "selecting": lambda: data(4, 5).index_select(1, indices(5, 7)).gather(1, indices(7, 4, 2)),
    "cross entropy": lambda: [
        F.cross_entropy(data(5, 4), ignored(5), torch.rand(4).double(), reduction=r)
        for r in ("mean", "sum", "none")
    ],
    "cross entropy of images": lambda: F.cross_entropy(data(2, 4, 5, 2), ignored(2, 5, 2)),
    "regression losses": lambda: [
        loss(data(5, 2), data(5, 2), reduction=r)
        for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)
        for r in ("mean", "sum", "none")
    ],
    "binary losses": lambda: (
        F.binary_cross_entropy(data(5, 2).sigmoid(), torch.rand(5, 2).double()),
        F.binary_cross_entropy_with_logits(
            data(5, 2), torch.rand(5, 2).double(), pos_weight=torch.rand(2).double()
        ),
    ),
}


def run(case):
    """The results, and the gradients of all leaves."""
    torch.manual_seed(0)
    results = case()
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    trained = [result for result in results if result.requires_grad]
    leaves, nodes = [], [result.grad_fn for result in trained]
    for node in nodes:
        leaves += [node.variable] if hasattr(node, "variable") else []
        nodes += [earlier for earlier, _ in node.next_functions if earlier]
    seeds = [torch.randn_like(result) for result in trained]
    return results, torch.autograd.grad(trained, leaves, seeds) if trained else ()


@pytest.mark.parametrize("name", CASES)
def test_operators_are_right_under_every_choice(name):
    with EveryChoice() as mode:
        decomposed = run(CASES[name])
    assert not mode.without_rule
    torch.testing.assert_close(decomposed, run(CASES[name]))


@pytest.mark.parametrize(
    "shapes", [((8, 4), (2, 4, 12)), ((2, 4, 12), (12, 8)), ((2, 4, 8), (2, 8, 12))], ids=str
)
def test_grouped_products_are_right_under_every_choice(shapes):
    def case():  # their kernel takes no float64; small whole numbers are exact all the same
        left, right = (indices(5, *shape).float().requires_grad_() for shape in shapes)
        ends = torch.tensor([4, 8], dtype=torch.int32) if left.ndim != right.ndim else None
        result = F.grouped_mm(left, right, offs=ends)
        seed = indices(5, *result.shape).float()
        return result.detach(), *torch.autograd.grad(result, (left, right), seed)

    with EveryChoice() as mode:
        split = run(case)
    assert not mode.without_rule
    torch.testing.assert_close(split, run(case))


@pytest.mark.parametrize("name", models.MODELS)
def test_all_that_a_real_model_uses_is_right_under_every_choice(name):
    module = models.build(name).double()
    (batch,) = models.batches(name, [(2, 5)])
    batch = {
        key: value.double() if value.is_floating_point() else value for key, value in batch.items()
    }
    with EveryChoice() as mode:
        module(**batch).loss.backward()
    assert not mode.without_rule
    assert len(mode.checked) > 10


def test_reshape_is_right_for_all_pairs_of_shapes():
    for total in 12, 30:
        triples = itertools.product(range(1, total + 1), repeat=3)
        shapes = {tuple(n for n in t if n > 1) for t in triples if math.prod(t) == total}
        with EveryChoice() as mode:
            for before, after in itertools.product(sorted(shapes), repeat=2):
                aten.view(torch.arange(total).view(before), after)
        assert len(mode.seen) >= len(shapes) ** 2
