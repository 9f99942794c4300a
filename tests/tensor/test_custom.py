import pytest
import torch
import torch.nn.functional as F

import meshwright as mw
from meshwright import Partial, Replicate, Shard
from meshwright.comm import job
from tests.support import on_ranks
from tests.support.training import Twins, assert_close, pairs

LINE = mw.ProcessMesh([0, 1, 2], ["x"])


@torch.library.custom_op("tests::product", mutates_args=())
def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left @ right


@torch.library.custom_op("tests::winner", mutates_args=())
def winner(scores: torch.Tensor) -> torch.Tensor:
    return scores.argmax(-1)


product.register_fake(lambda left, right: left @ right)
winner.register_fake(lambda scores: scores.argmax(-1))
product.register_autograd(
    lambda context, g: (
        product(g, context.saved_tensors[1].t()),
        product(context.saved_tensors[0].t(), g),
    ),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


@on_ranks(3)
def test_a_rule_lets_a_custom_operator_run_split():
    left, right, transport = data(4, 7), data(7, 5), job.current().transport
    ours = mw.shard_tensor(left, LINE, [Shard(1)]), mw.shard_tensor(right, LINE, [Shard(0)])
    assert product(*ours).placements == [Replicate()]
    mw.register_rule(product, "m k, k n -> m n", reduced="k")
    before, result = transport.received_bytes, product(*ours)
    assert (result.placements, transport.received_bytes) == ([Partial()], before)
    assert_close(result, left @ right)

    class Custom(torch.nn.Linear):
        def forward(self, x):
            return product(x, self.weight.t()) + self.bias

    torch.manual_seed(0)
    assert Twins(Custom(5, 3), F.mse_loss, dp=3).train(pairs()).plan.gathered == {}


@on_ranks(3)
def test_a_label_that_vanishes_is_not_taken_for_a_sum():
    mw.register_rule("tests::winner", "... k -> ...")
    scores = data(2, 4, 7)
    for dim in range(3):
        assert (
            winner(mw.shard_tensor(scores, LINE, [Shard(dim)])).tolist()
            == scores.argmax(-1).tolist()
        )
    assert winner(mw.shard_tensor(scores, LINE, [Shard(1)])).placements == [Shard(1)]
    mw.register_rule(winner, "m k -> m")
    with pytest.raises(mw.LayoutError, match=r"does not fit winner.*\(2, 4, 7\)"):
        winner(mw.shard_tensor(scores, LINE, [Shard(0)]))


def test_a_bad_rule_is_refused():
    for notation, message in (
        ("m k", "not a rule"),
        ("m m -> m", "repeats a label"),
        ("m+ -> m", "not a rule"),
    ):
        with pytest.raises(mw.LayoutError, match=message):
            mw.register_rule(winner, notation)
    with pytest.raises(mw.ArgumentError, match="local_map"):
        mw.register_rule(print, "m -> m")


@pytest.mark.parametrize("members", [[0, 1, 2], [2, 0]])
@on_ranks(3)
def test_local_map_gives_the_reference_values_and_gradients(members):
    def function(rows, weight, scale):
        return (rows @ weight).tanh() * scale, rows.square().sum(), weight.square().sum()

    mesh, plain = mw.ProcessMesh(members), [data(7, 5).requires_grad_(), data(5).requires_grad_()]
    ours = [mw.shard_tensor(plain[0], mesh, [Shard(1)]), plain[1].detach().requires_grad_()]
    mapped = mw.local_map(
        function, [[Shard(0)], [Partial()], [Replicate()]], [[Shard(0)], None, None]
    )
    results = mapped(*ours, 2), function(*plain, 2)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)
    for parts in results:
        sum(part.sum() for part in parts).backward()
    for actual, expected in zip(ours, plain, strict=True):
        assert_close(actual.grad, expected.grad)
    with pytest.raises(mw.LayoutError, match="1 entries for 3 arguments"):
        mw.local_map(function, [Shard(0)], [None])(*ours, 2)


@on_ranks(3)
def test_local_map_has_second_derivatives_and_its_writes_are_seen():
    x = mw.shard_tensor(torch.arange(4.0), LINE, [Shard(0)]).requires_grad_()
    (slope,) = torch.autograd.grad(
        mw.local_map(lambda a: a**3, [Shard(0)])(x).sum(), x, create_graph=True
    )
    slope.sum().backward()
    assert x.grad.tolist() == [0, 6, 12, 18]
    base = mw.shard_tensor(torch.ones(4), LINE, [Shard(0)])
    view = base[3]
    mw.local_map(torch.Tensor.zero_, [Shard(0)])(base)
    assert view.item() == 0
