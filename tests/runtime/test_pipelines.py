"""Pipelines, micro-batches and recomputation against one plain process."""

import copy
import itertools
import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw
from meshwright.comm import job
from tests.support import BOTH, models, on_ranks
from tests.support.training import Twins, assert_close, assert_same_state, mlp, momentum, pairs

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]
TRANSFORMERS = ["gpt2", "llama", "t5", "vit"]


def deep():
    return mlp(5, 9, 7, 9, 7, 9, 7, 3)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", TRANSFORMERS)
@on_ranks(2)
def test_a_real_model_matches_under_every_schedule(name, schedule):
    twins = Twins(models.build(name), pp=2, schedule=schedule, micro_batches=3)
    plan = twins.train(models.batches(name, [(7, 7)] * 2)).plan
    assert (plan.pp, plan.schedule, plan.micro_batches) == (2, schedule, 3)
    assert len(plan.stages) == (4 if schedule == "interleaved" else 2)


@pytest.mark.long
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_eight_ranks_match_with_everything_at_once(name):
    def train():
        pins = {"dp": 2, "tp": 2, "pp": 2, "sharding": 3, "recompute": "full", "micro_batches": 2}
        twins = Twins(models.build(name), clip_grad_norm=0.5, **pins)
        return twins.train(models.batches(name, [(7, 7)] * 2)).plan.summary

    assert "dp=2, tp=2, pp=2, sharding=3" in mw.spawn(train, 8)[0]


FIELDS = {
    "degrees": [(4, 1, 1), (2, 2, 1), (2, 1, 2), (1, 2, 2), (1, 1, 4)],
    "sharding": [0, 1, 2, 3],
    "fuse_broadcast_MB": [1e-4, 32],
    "micro_batches": [None, 1, 3],
    "schedule": SCHEDULES,
    "interleave": [None, 1, 2],
    "recompute": ["none", "selective", "full"],
    "precision": [None, "bf16", "fp16"],
    "clip_grad_norm": [None, 0.1],
    "memory_limit": [None, "1GiB"],
    "capture": ["auto", "required"],
}


def pairwise(fields):
    """Few settings among which every two values of different fields meet."""
    chance, settings = random.Random(0), []
    items = [[(name, value) for value in values] for name, values in fields.items()]
    unmet = {pair for two in itertools.combinations(items, 2) for pair in itertools.product(*two)}
    while unmet:
        drawn = ([chance.choice(values) for values in items] for _ in range(200))
        best = max(drawn, key=lambda row: len(unmet.intersection(itertools.combinations(row, 2))))
        unmet.difference_update(itertools.combinations(best, 2))
        settings.append(dict(best))
    return settings


class Tied(nn.Module):
    """A tied table, a tensor that skips all the blocks, a buffer, and ignored labels."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(11, 6)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6)) for _ in range(4)
        )
        self.register_buffer("gain", torch.rand(6))

    def forward(self, tokens):
        first = hidden = self.table(tokens) * self.gain
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return F.linear((hidden + first) * self.gain, self.table.weight)


def token_loss(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1).float(), labels.flatten())


def tokens(*sizes):
    generator = torch.Generator().manual_seed(2)
    drawn = [torch.randint(11, (2, *size), generator=generator) for size in sizes]
    return [(given, labels.masked_fill(labels < 4, -100)) for given, labels in drawn]


@on_ranks(4, transports=[pytest.param("auto", marks=pytest.mark.long), "gloo"])
def test_every_two_fields_of_a_strategy_work_together():
    (batch,) = tokens((13, 3))
    for pins in pairwise(FIELDS):
        pins |= dict(zip(("dp", "tp", "pp"), pins.pop("degrees"), strict=True))
        twins = Twins(Tied(), token_loss, **pins)
        if pins["precision"] is None:
            twins.train([batch] * 2)
            continue
        # Sixteen bits round differently in every layout, so the gradients get their precision.
        twins.model.load_run_state(twins.model.run_state() | {"loss_scale": [256.0, 0]})
        twins.model.step(batch, update=False)
        token_loss(twins.reference(batch[0]), batch[1]).backward()
        for ours, theirs in zip(
            twins.module.parameters(), twins.reference.parameters(), strict=True
        ):
            error = (mw.unshard_dtensor(ours.grad) - theirs.grad).norm() / theirs.grad.norm()
            assert error < {"bf16": 0.04, "fp16": 0.005}[pins["precision"]], pins
        twins.model(batch)


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_ranks(3, transports=BOTH)
def test_uneven_micro_batches_changing_lengths_and_a_short_last_batch(schedule):
    twins = Twins(Tied(), token_loss, pp=3, schedule=schedule, micro_batches=3)
    model = twins.train(tokens((8, 5), (8, 4), (8, 1), (2, 5), (1, 5), (8, 5)))
    assert model.step_counts == {"captured": 6, "eager": 0}
    assert "def stage_" in model.dist_main_program()


@pytest.mark.parametrize("pins", [{"dp": 2}, {"pp": 2}], ids=str)
@on_ranks(2)
def test_a_masked_mean_counts_tokens_and_not_parts(pins):
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    for layer in module:
        nn.init.ones_(layer.weight)
    losses = torch.tensor([[4.0, 9, 9], [0, 0, 0], [9, 9, 9], [9, 9, 9]]).unsqueeze(-1)
    mask = torch.tensor([[1.0, 0, 0], [1, 1, 1], [0, 0, 0], [0, 0, 0]]).unsqueeze(-1)
    twins = Twins(module, lambda x, m: (x * m).sum() / m.sum(), micro_batches=2, **pins)
    assert twins.model.eval()(losses, mask) == 1.0
    twins.model.train()
    twins.train([(losses, mask)])


@on_ranks(2)
def test_clipping_sees_the_gradients_of_all_stages():
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    for layer, value in zip(module, (4.0, 3.0), strict=True):
        nn.init.constant_(layer.weight, value)
    optimizer, strategy = (
        torch.optim.SGD(module.parameters(), 1),
        mw.Strategy(pp=2, clip_grad_norm=1),
    )
    model, _ = mw.to_static(module, None, lambda x, _: x.mean(), optimizer, strategy)
    model(torch.ones(2, 1), torch.ones(2))
    assert model.grad_norm == pytest.approx(5)
    assert [layer.weight.item() for layer in module] == pytest.approx([3.4, 2.2])


@on_ranks(3)
def test_a_tied_weight_is_one_parameter_on_the_first_and_the_last_stage():
    twins = Twins(Tied(), token_loss, pp=3, micro_batches=2)
    weight = twins.module.table.weight
    twins.train(tokens((5, 3), (5, 3)))
    assert weight is twins.module.table.weight
    assert weight.shape == (11, 6)
    assert weight.to_local().numel() == (0 if mw.rank() == 1 else 66)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
@on_ranks(2, transports=BOTH)
def test_evaluation_prediction_and_eager_calls_go_through_the_stages(schedule):
    twins = Twins(Tied(), token_loss, pp=2, micro_batches=3, schedule=schedule)
    (given, labels), other = tokens((7, 3), (4, 2))
    model = twins.train([(given, labels)])
    expected = twins.reference(given)
    assert_close(model.eval()(given, labels), token_loss(expected, labels))
    assert_close(model.predict()(given), expected)
    assert_close(twins.module(given), expected)
    assert_close(model.train().step(given, labels, update=False, outputs=True)[1], expected)
    token_loss(expected, labels).backward()
    twins.train([other])


@on_ranks(2)
def test_a_pipelined_language_model_generates():
    twins = Twins(models.build("llama"), pp=2)
    twins.train(models.batches("llama")[:1]).eval()
    prompt, options = torch.tensor([[5, 6, 7]]), {"max_new_tokens": 3, "do_sample": False}
    expected = twins.reference.eval().generate(prompt, **options)
    assert twins.module.generate(prompt, **options).tolist() == expected.tolist()


@on_ranks(4)
def test_a_loader_feeds_a_pipeline_and_a_layer_may_be_unfrozen():
    (data,) = pairs([21])
    loader = DataLoader(TensorDataset(*data), batch_size=9)
    module = deep()
    module[0].requires_grad_(False)
    optimizer = lambda module: torch.optim.Adafactor(module.parameters())  # noqa: E731
    twins = Twins(module, F.mse_loss, optimizer, loader, dp=2, pp=2, sharding=1, micro_batches=2)
    for batch, plain in zip(twins.loader, loader, strict=True):
        twins.step(batch, plain)
        twins.both(lambda module: module[0].requires_grad_(True))
    assert_same_state(twins.module, twins.reference)


@on_ranks(2)
def test_a_parameter_without_dimensions_is_updated_in_its_stage():
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self.gain

    module = Scaled(*mlp())
    module.gain = nn.Parameter(torch.tensor(2.0))
    Twins(module, F.mse_loss, lambda m: torch.optim.AdamW(m.parameters()), pp=2).train(pairs())


@on_ranks(2)
def test_batch_norm_runs_in_a_pipeline_of_one_micro_batch_and_refuses_more():
    batches = models.batches("resnet")[:2]
    assert Twins(models.build("resnet"), pp=2).train(batches).plan.micro_batches == 1
    with pytest.raises(mw.StrategyError, match=r"mixes samples: mean in resnet\.embedder"):
        Twins(models.build("resnet"), loader=batches, micro_batches=2)


@on_ranks(1)
def test_a_contrastive_loss_refuses_micro_batches():
    def contrastive(rows, others):
        return F.cross_entropy(rows @ rows.T + others.sum(), torch.arange(len(rows)))

    with pytest.raises(mw.StrategyError, match="mixes samples"):
        Twins(mlp(), contrastive, loader=pairs(), micro_batches=2)


LOSSES = {
    "a function of the mean": lambda x, y: F.mse_loss(x, y).sqrt(),
    "centred outputs": lambda x, y: F.mse_loss(x - x.mean(0), y),
    "centred labels": lambda x, y: F.mse_loss(x, (y - y.mean(0)) / y.std()),
    "a maximum": lambda x, y: (x - y).amax(),
    "sorted": lambda x, y: F.mse_loss(x.sort(0).values, y),
    "neighbours": lambda x, y: F.mse_loss(x[1:], y[:-1]),
    "by position": lambda x, y: (F.mse_loss(x, y, reduction="none").sum(1) * torch.arange(7)).sum(),
    "rolled labels": lambda x, y: F.l1_loss(x, y.roll(1, 0)),
    "two terms": lambda x, y: F.mse_loss(x, y) + 0.1 * x.abs().mean() + 3,
    "transposed": lambda x, y: (x.T - y.T).flatten().square().mean(),
    "a ratio": lambda x, y: (x * y).sum() / (x.square().sum() + 1),
    "by class": lambda x, y: F.cross_entropy(
        x, y.argmax(1), torch.tensor([1.0, 2, 5]), label_smoothing=0.1
    ),
}
EXACT = {"centred labels", "by position", "rolled labels", "two terms", "transposed", "by class"}


@on_ranks(2)
def test_a_loss_in_micro_batches_is_exact_or_refused():
    worked = set()
    for (name, loss), pins in itertools.product(LOSSES.items(), [{"dp": 2}, {"pp": 2}]):
        try:
            Twins(mlp(), loss, micro_batches=3, **pins).train(pairs([7, 7]))
            worked.add(name)
        except mw.StrategyError as error:
            assert "mixes samples" in str(error)
    assert worked >= EXACT


@on_ranks(2)
def test_a_penalty_on_the_weights_counts_once():
    class Penalised(nn.Sequential):
        def forward(self, x, y):
            return F.mse_loss(super().forward(x), y) + sum(
                p.square().sum() for p in self.parameters()
            )

    for pins in {"dp": 2, "sharding": 3}, {"pp": 2}:
        Twins(Penalised(*deep()), micro_batches=3, **pins).train(pairs([7, 7]))


@pytest.mark.parametrize("pins", [{"dp": 2}, {"pp": 2, "micro_batches": 3}], ids=str)
@on_ranks(2)
def test_recomputation_draws_the_same_masks_again(pins):
    def train(recompute):
        module = models.build("gpt2", resid_pdrop=0.3, attn_pdrop=0.3)
        strategy = mw.Strategy(recompute=recompute, schedule="1f1b", sharding=0, **pins)
        model, _ = mw.to_static(module, None, None, momentum(module), strategy)
        torch.manual_seed(3)
        return torch.stack([model(batch) for batch in models.batches("gpt2")])

    kept = train("none")
    assert_close(train("selective"), kept)
    assert_close(train("full"), kept)


@on_ranks(1)
def test_micro_batches_draw_different_masks():
    module = nn.Sequential(nn.Linear(1, 64), nn.Dropout(0.5))
    model, _ = mw.to_static(
        module, None, F.mse_loss, momentum(module), mw.Strategy(micro_batches=2)
    )
    outputs = model.step(torch.ones(2, 1), torch.ones(2, 64), outputs=True)[1]
    assert not torch.equal(outputs[0] == 0, outputs[1] == 0)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_a_model_keeps_its_own_checkpointing(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            for block in list(self)[1:]:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    blocks = [nn.Linear(5, 3), *(mlp(3, 400, 3) for _ in range(4))]
    batches, pins = pairs([200] * 2), {"pp": 2, "micro_batches": 2, "schedule": "gpipe"}
    plain = Twins(copy.deepcopy(nn.Sequential(*blocks)), F.mse_loss, **pins).train(batches)
    lean = Twins(Checkpointed(*blocks), F.mse_loss, **pins).train(batches)
    assert lean.plan.peak_bytes < 0.7 * plain.plan.peak_bytes


@on_ranks(3)
def test_more_stages_than_layers_is_an_error_before_any_training():
    with pytest.raises(mw.StrategyError, match=r"pp=3 needs 3 stages, but .* at most 2"):
        Twins(mlp(), F.mse_loss, loader=pairs(), pp=3)


@pytest.mark.parametrize(
    "pins", [{"pp": 2}, {"micro_batches": 2}, {"recompute": "full"}, {"memory_limit": 1e9}], ids=str
)
@on_ranks(2)
def test_a_pin_that_an_eager_model_cannot_honour_is_an_error(pins):
    with pytest.raises(mw.StrategyError, match=f"{next(iter(pins))}=.* needs a captured model"):
        Twins(mlp(), F.mse_loss, loader=pairs(), capture="off", **pins)


@on_ranks(3, transports=BOTH)
def test_a_bad_label_in_the_last_stage_is_an_error_on_all_ranks_and_changes_nothing():
    twins, (batch,) = Twins(Tied(), token_loss, pp=3, micro_batches=3), tokens((6, 3))
    twins.train([batch])
    with pytest.raises(mw.BatchError, match="out of bounds"):
        twins.model(batch[0], batch[1].index_fill(0, torch.tensor(4), 50))
    twins.train([batch])


@on_ranks(4, transports=BOTH)
def test_the_ledger_of_a_pipeline_is_what_the_transport_counted():
    twins, batches = (
        Twins(Tied(), token_loss, dp=2, pp=2, sharding=3, micro_batches=2),
        tokens((7, 3)),
    )
    twins.train(batches)
    before = job.current().transport.received_bytes
    twins.model(batches[0])
    report = mw.comm_analyse(twins.model)
    assert report.total_bytes == job.current().transport.received_bytes - before
    assert "pp" in {row.axis for row in report.rows}


@on_ranks(4)
def test_a_timeline_holds_every_action_of_every_rank(tmp_path):
    twins = Twins(deep(), F.mse_loss, dp=2, pp=2, micro_batches=2, schedule="zero-bubble")
    with twins.model.timeline(tmp_path / "step.json"):
        twins.step(pairs()[0])
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["ph"] == "M"] == [f"rank {r}" for r in range(4)]
    for rank in range(4):
        spans = sorted(
            (e for e in events if e["ph"] == "X" and e["pid"] == rank + 1), key=lambda e: e["ts"]
        )
        names = [event["name"] for event in spans]
        assert {"forward 1", "backward 0", "weights 1", "send 0", "receive 1", "update"} <= set(
            names
        )
        assert any(name.startswith("start_") for name in names)
        # Perfetto wants the spans of one track to nest.
        for one, other in itertools.combinations(spans, 2):
            end = one["ts"] + one["dur"]
            assert other["ts"] >= end - 1e-3 or other["ts"] + other["dur"] <= end + 1e-3
