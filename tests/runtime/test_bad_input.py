"""Each error is raised on every rank, names its cause, and leaves the job able to go on."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import meshwright as mw
from tests.support import BOTH, on_ranks
from tests.support.training import Twins, mlp, momentum, pairs


@on_ranks(3, transports=BOTH)
def test_pins_that_do_not_fit():
    with pytest.raises(ValueError, match=r"(?s)dp=2 does not fit a job of 3 ranks.*dp=3, tp=1"):
        mw.to_static(mlp(), strategy=mw.Strategy(dp=2))
    with pytest.raises(mw.StrategyError, match="different strategies"):
        mw.to_static(mlp(), strategy=mw.Strategy(sharding=mw.rank()))
    with pytest.raises(mw.StrategyError, match="tp=3 needs a captured model"):
        mw.to_static(mlp(), pairs(), F.mse_loss, strategy=mw.Strategy(tp=3, capture="off"))


@on_ranks(2)
def test_arguments_of_the_wrong_kind():
    with pytest.raises(TypeError, match=r"loss must be a function.*SGD"):
        mw.to_static(module := mlp(), pairs(), momentum(module))
    with pytest.raises(mw.ModelError, match="LBFGS"):
        mw.to_static(module, optimizer=torch.optim.LBFGS(module.parameters()))
    with pytest.raises(mw.ModelError, match="meta device"):
        mw.to_static(torch.nn.ParameterList([torch.ones(2, device="meta")]))
    with pytest.raises(
        mw.ModelError, match=r"0.weight is .*\(7, 5\) on rank 0, but .*\(8, 5\) on rank 1"
    ):
        mw.to_static(mlp(5, 7 + mw.rank()))
    with pytest.raises(mw.LoaderError, match="empty"):
        mw.to_static(module, [])


@on_ranks(2)
def test_a_mode_without_its_parts():
    inputs = [(x,) for x, _ in pairs()]
    model, _ = mw.to_static(module := mlp(), inputs)
    with pytest.raises(mw.ModeError, match="needs an optimizer"):
        model.train()
    with pytest.raises(mw.ModeError, match="needs a loss"):
        model.eval()
    with pytest.raises(mw.ModeError, match="needs a loss"):
        mw.to_static(module, inputs, optimizer=momentum(module))
    with pytest.raises(mw.ModeError, match=r"has shape \(7, 3\)"):
        mw.to_static(module, pairs(), nn.MSELoss(reduction="none"))
    with pytest.raises(mw.ModeError, match="before the first batch"):
        mw.to_static(module)[0].plan  # noqa: B018


@pytest.mark.parametrize("capture", ["auto", "required", "off"])
@on_ranks(3, transports=BOTH)
def test_a_batch_that_does_not_fit(capture):
    twins = Twins(mlp(), F.mse_loss, capture=capture)
    (x, y), *_ = pairs()
    for _ in "before training", "after":
        with pytest.raises(mw.BatchError, match=r"(?s)cannot be multiplied.*float32\[7, 4\]"):
            twins.model(x[:, :4], y)
        with pytest.raises(mw.BatchError, match="unexpected keyword argument 'x'"):
            twins.model({"x": x})
        with pytest.raises(mw.BatchError, match="of type str"):
            twins.model("text")
        twins.train(pairs())
    assert (twins.model.plan.eager_reason is None) == (capture != "off")


@pytest.mark.parametrize("pins", [{"dp": 3}, {"tp": 3}, {"capture": "off"}], ids=str)
@on_ranks(3, transports=BOTH)
def test_an_index_out_of_range_on_one_rank_changes_nothing(pins):
    torch.manual_seed(0)
    twins = Twins(nn.Sequential(nn.Embedding(3001, 5), mlp()), F.cross_entropy, **pins)
    good = torch.tensor([0, 1, 2, 1, 2])
    twins.train([(good, good)])
    bad = torch.tensor([0, 1, 2, 1, 3001])
    # A table that is split by rows checks its own indices, and can name the one at fault.
    is_split = any(row.computed.startswith("[3001/") for row in twins.model.plan.parameters)
    index = (
        "index 3001 is out of bounds for size 3001" if is_split else "index out of range in self"
    )
    for batch, cause in ((bad, good), index), ((good, bad), "Target 3001 is out of bounds"):
        with pytest.raises(mw.BatchError, match=cause):
            twins.model(batch)
    twins.train([(good, good)])


@on_ranks(3, transports=BOTH)
def test_ranks_that_pass_their_own_batches():
    twins = Twins(mlp(), F.mse_loss)
    for _ in "before training", "after":
        with pytest.raises(mw.BatchError, match=r"(?s)different values.*whole global batch"):
            twins.model(pairs()[mw.rank()])
        with pytest.raises(mw.BatchError, match=r"Rank 1 was asked to train on .*\[8, 5\]"):
            twins.model(pairs([7 + mw.rank()])[0])
        twins.train(pairs())


@on_ranks(2)
def test_a_change_to_the_model_on_one_rank():
    twins = Twins(nn.Sequential(mlp(), nn.BatchNorm1d(3)), F.mse_loss)
    twins.train(pairs())
    twins.module.train(mw.rank() == 0)
    with pytest.raises(mw.ModelError, match="different steps"):
        twins.model(pairs()[0])


@pytest.mark.parametrize("sharding", [0, 3])
@on_ranks(2)
def test_ranks_that_drift_apart_between_steps(sharding):
    twins, batch = Twins(mlp(), F.mse_loss, sharding=sharding), pairs()[0]
    twins.step(batch)
    with pytest.raises(mw.ModelError, match="'update': False"):
        twins.model.step(batch, update=mw.rank() == 0)
    twins.optimizer.param_groups[0]["lr"] = mw.rank()
    with pytest.raises(mw.ModelError, match="'lr': 1"):
        twins.model(batch)
    twins.optimizer.param_groups[0]["lr"] = 0
    if mw.rank() == 0:
        twins.model.load_state_dict(mlp().state_dict())
    with pytest.raises(mw.ModelError, match="load_state_dict among them, on all ranks"):
        twins.model(batch)


@pytest.mark.parametrize("capture", ["required", "off"])
@on_ranks(2)
def test_what_one_process_would_refuse_or_see_through_an_alias(capture):
    def loss(outputs, classes):
        return (outputs * F.one_hot(classes, 3)).sum()

    with pytest.raises(mw.BatchError, match=r"one_hot got a class that is out of range"):
        Twins(mlp(), loss, capture=capture).model(torch.ones(2, 5), torch.tensor([0, 3]))
    twins = Twins(nn.Sequential(nn.ReLU(inplace=True), mlp(5, 5)), F.mse_loss, capture=capture)
    x = -torch.ones(4, 5)
    with pytest.raises(mw.BatchError, match="shares memory"):
        twins.model(x, x)
    twins.model(x, x.clone())
    assert not x.any()


@on_ranks(2)
def test_other_libraries_writers_are_told_what_to_use_instead(tmp_path):
    module = mlp()
    mw.sharded_data_parallel(module, momentum(module))
    placed = mw.shard_tensor(torch.ones(4, 2), mw.ProcessMesh([0, 1]), [mw.Shard(0)])
    for state in module.state_dict(), {"whole": placed}, {"rows": placed[1:]}:
        with pytest.raises(mw.OperatorError, match=r"mw\.export"):
            save_file(state, tmp_path / "weights")
    assert not list(tmp_path.iterdir())


@on_ranks(1)
def test_an_attribute_of_the_module_is_pointed_to():
    model, _ = mw.to_static(mlp())
    with pytest.raises(AttributeError, match=r"use model\.module\.named_parameters"):
        model.named_parameters()
    with pytest.raises(AttributeError, match=r"no attribute 'generate'\.$"):
        model.generate()
