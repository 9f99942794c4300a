"""`DataParallel` (stage 0) and every sharding stage, against the mean of the ranks' losses."""

import copy
import dataclasses
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw
from meshwright.comm import job
from tests.support import BOTH, models, on_ranks
from tests.support.training import assert_close, assert_same_state, mlp, pairs

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
sharded_stages = pytest.mark.parametrize("stage", [1, 2, 3])
everywhere = on_ranks(2, 3, transports=BOTH)


def decaying(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def wrap(module, stage, optimizer=decaying, size=1e-4, **options):
    optimizer = optimizer(module)
    if stage == 0:
        return mw.DataParallel(module, size, size, **options), optimizer
    return mw.sharded_data_parallel(module, optimizer, stage, size, **options)


def rows(rank, step=0):
    return torch.randn(2 + rank, 5, generator=torch.Generator().manual_seed(100 * step + rank))


class Both:
    """A parallel model and its reference. A loss is a function of a model and a rank."""

    def __init__(self, module, stage, optimizer=decaying, **options):
        self.module, self.reference = module, copy.deepcopy(module)
        self.model, self.optimizer = wrap(module, stage, optimizer, **options)
        self.reference_optimizer = optimizer(self.reference)

    def expect(self, loss, ranks=None):
        for rank in range(mw.world_size()) if ranks is None else ranks:
            (loss(self.reference, rank) / mw.world_size()).backward()

    def backward(self, *losses):
        for loss in losses[:-1]:
            with self.model.no_sync():
                loss(self.model, mw.rank()).backward()
        losses[-1](self.model, mw.rank()).backward()
        for loss in losses:
            self.expect(loss)
        for (name, ours), theirs in zip(
            self.module.named_parameters(), self.reference.parameters(), strict=True
        ):
            assert (ours.grad is None) == (theirs.grad is None), name
            if ours.grad is not None:
                assert_close(ours.grad.to_dense(), theirs.grad.to_dense(), name)

    def update(self, clear=True):
        for optimizer in self.optimizer, self.reference_optimizer:
            optimizer.step()
            if clear:
                optimizer.zero_grad()
        assert_same_state(self.module, self.reference)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.again = self.towers[0]
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x, path, reentrant=None):
        x = x.clone().requires_grad_()
        for index in path:
            tower = self.towers[index]
            x = (
                tower(x) if reentrant is None else checkpoint(tower, x, use_reentrant=reentrant)
            ).tanh()
        return x.square().mean() * (self.gain if path else 1)

    def custom(self, x):
        frozen = self.towers[2].weight.detach()
        return (x @ self.towers[1].weight.T @ frozen).square().mean() + self.gain.abs()


def along(*paths, **options):
    """Each rank takes its own path."""
    return lambda model, rank: model(rows(rank), paths[rank % len(paths)], **options)


@every_stage
@everywhere
def test_towers_alternate_and_an_unused_one_gets_no_weight_decay(stage):
    both = Both(Towers(), stage)
    for step in range(4):
        both.backward(along([step % 2]))
        assert both.module.towers[2].weight.grad is None
        both.update()


@every_stage
@pytest.mark.parametrize("clear", [True, False])
@everywhere
def test_a_branch_is_taken_by_nobody_by_one_rank_or_by_all(stage, clear):
    both = Both(Towers(), stage)
    for paths in ([0],), ([0, 1], [0]), ([0], [0, 1]), ([0, 1],), ([], [3, 2]), ([0],):
        both.backward(along(*paths))
        both.update(clear)


@every_stage
@on_ranks(3, transports=BOTH)
def test_random_branches_accumulations_and_bucket_sizes(stage):
    chance = random.Random(stage)

    def path():
        return chance.choices(range(4), k=chance.randrange(5))

    for size in 1e-6, 2e-4, 3e-4, 25:
        both = Both(Towers(), stage, size=size)
        for _ in range(4):
            both.backward(*(along(path(), path(), path()) for _ in range(chance.randint(1, 3))))
            both.update(clear=chance.random() < 0.7)


@every_stage
@everywhere
def test_accumulation_checkpointing_and_other_ways_to_a_loss(stage):
    both = Both(Towers(), stage)
    inner = {id(both.model): both.module, id(both.reference): both.reference}
    for losses in (
        [along([0]), along([1])],
        [along([1, 0, 1], [1, 1], reentrant=True)],
        [along([1, 0, 1], [1, 1], reentrant=False)],
        [lambda model, rank: along([0], [1])(model, rank) + along([2])(model, rank)],
        [lambda model, rank: along([3, 3], [1], reentrant=True)(inner[id(model)], rank)],
        [lambda model, rank: inner[id(model)].custom(rows(rank))],
    ):
        both.backward(*losses)
        both.update()
    with torch.no_grad():
        assert_close(both.module.custom(rows(mw.rank())), both.reference.custom(rows(mw.rank())))


@dataclasses.dataclass
class Output:
    parts: dict


@every_stage
@everywhere
def test_nested_outputs_a_detach_and_mixed_dtypes(stage):
    class Halves(Towers):
        def forward(self, x):
            hidden = self.towers[0](x).detach()
            return Output({"a": [self.towers[1](hidden)], "b": self.towers[2](hidden.double())})

    module = Halves()
    module.towers[2].double()
    both = Both(module, stage)
    both.backward(
        lambda model, rank: (
            (parts := model(rows(rank)).parts)["a"][0].sum() + rank * parts["b"].sum()
        )
    )
    both.update()


@every_stage
@everywhere
def test_a_sparse_embedding(stage):
    class Lookup(Towers):
        def forward(self, x, looks):
            return super().forward(x, [0]) + (
                self.table(torch.tensor([1, 1, 6])).square().sum() if looks else 0
            )

    module = Lookup()
    module.table = nn.Embedding(9, 4, sparse=True)
    both = Both(module, stage, lambda m: torch.optim.SGD(m.parameters(), 0.1))
    for users in [1], [], [0, 1, 2]:
        both.backward(lambda model, rank, users=users: model(rows(rank), rank in users))
        assert not users or module.table.weight.grad.is_sparse
        both.update()


@every_stage
@everywhere
def test_ranks_with_fewer_batches_finish_with_equal_weights_under_join(stage):
    both, counts = Both(Towers(), stage), [5, 3, 0]
    for _ in range(2):
        with both.model.join():
            for _ in range(counts[mw.rank()]):
                both.optimizer.zero_grad()
                with both.model.no_sync():
                    along([3])(both.model, mw.rank()).backward()
                for path in [0], [0, 1]:
                    along(path, [1, 2])(both.model, mw.rank()).backward()
                nn.utils.clip_grad_norm_(both.model.parameters(), 0.05)
                both.optimizer.step()
        for step in range(5):
            both.reference_optimizer.zero_grad()
            for loss in along([3]), along([0], [1, 2]), along([0, 1], [1, 2]):
                both.expect(loss, [r for r in range(mw.world_size()) if step < counts[r]])
            nn.utils.clip_grad_norm_(both.reference.parameters(), 0.05)
            both.reference_optimizer.step()
        assert_same_state(both.module, both.reference)
        counts = [2, 5, 4]


@every_stage
@everywhere
def test_a_last_batch_of_one_sample_gives_the_result_of_one_process(stage):
    both, loader = Both(mlp(), stage), DataLoader(TensorDataset(*pairs([11])[0]), 5, shuffle=True)
    torch.manual_seed(mw.rank())
    shares = mw.shard_dataloader(loader)
    assert len(shares) == 2 + (mw.rank() == 0)
    with both.model.join():
        for x, y in shares:
            mw.global_mean(F.mse_loss(both.model(x), y, reduction="sum"), y.numel()).backward()
            both.optimizer.step()
            both.optimizer.zero_grad()
    torch.manual_seed(0)
    for x, y in loader:
        F.mse_loss(both.reference(x), y).backward()
        both.reference_optimizer.step()
        both.reference_optimizer.zero_grad()
    assert_same_state(both.module, both.reference)


@every_stage
@pytest.mark.parametrize("skipped", ["the rest", "backward", "the update"])
@on_ranks(2, transports=BOTH)
def test_ranks_out_of_step_get_an_error_that_names_join(stage, skipped):
    model, optimizer = wrap(Towers(), stage)
    with pytest.raises(mw.CommunicationError, match=r"join\(\)"):
        for step in range(3):
            skips = mw.rank() == 1 and step == 1
            if skips and skipped == "the rest":
                mw.all_reduce(torch.ones(1))
            loss = along([0])(model, mw.rank())
            if not (skips and skipped == "backward"):
                loss.backward()
            if not skips:
                optimizer.step()
            optimizer.zero_grad()
    # A model that is out of step would be reported again in the next test on these ranks.
    del model, optimizer, loss
    gc.collect()


@every_stage
@everywhere
def test_ranks_start_as_rank_zero_and_buffers_do_not_drift(stage):
    def build(seed):
        torch.manual_seed(seed)
        module = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
        module.register_buffer("flags", torch.rand(9) > 0.5)
        module.register_buffer("table", torch.randint(99, (4,)))
        return module

    model, _ = wrap(build(mw.rank()), stage)
    reference = build(0)
    assert_same_state(model, reference)
    model(rows(mw.rank())).sum().backward()
    reference(rows(0))
    assert_same_state(model, reference)
    with pytest.raises(mw.ModelError, match=r"0.weight is .* on rank 0, but"):
        wrap(mlp(5, 3 + mw.rank()), stage)


@on_ranks(2, transports=BOTH)
def test_evaluation_counts_each_sample_once():
    batches = {
        "indexed": DataLoader([{"n": n, "name": str(n)} for n in range(5)], 5),
        "listed": [{"n": torch.arange(5), "name": list("01234")}],
    }
    for loader in batches.values():
        (batch,) = mw.shard_dataloader(loader)
        assert batch["name"] == [str(n) for n in batch["n"].tolist()]
        assert mw.global_mean((batch["n"] == 4).sum(), len(batch["n"])) == pytest.approx(1 / 5)
        assert mw.gather(batch["n"]).tolist() == [0, 1, 2, 3, 4]
        assert mw.all_reduce(batch["n"].max(), "max") == 4


@everywhere
def test_ranks_decode_different_numbers_of_tokens_under_join():
    both = Both(models.build("llama").eval(), 3, size=0.01)
    count = [3, 7, 1][mw.rank()]
    prompt = {
        "input_ids": torch.tensor([[5, 6 + mw.rank()]]),
        "max_new_tokens": count,
        "pad_token_id": 0,
    }
    with both.model.join():
        tokens = both.model.generate(**prompt)
    assert tokens.tolist() == both.reference.generate(**prompt).tolist()


@every_stage
@everywhere
def test_losses_over_all_ranks_give_the_gradients_of_one_process(stage):
    both, everything = (
        Both(mlp(), stage),
        torch.cat([rows(rank) for rank in range(mw.world_size())]),
    )
    own, expected = both.model(rows(mw.rank())), both.reference(everything)
    joined = mw.gather(own)
    loss = (joined @ joined.T).logsumexp(0).mean() + mw.global_mean(
        own.relu().sum(), (own > 0).sum()
    )
    reference = (expected @ expected.T).logsumexp(0).mean() + expected.relu().sum() / (
        expected > 0
    ).sum()
    assert_close(loss, reference)
    loss.backward()
    reference.backward()
    norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (both.model, both.reference)]
    assert_close(*norms)
    both.update()


@every_stage
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon", "LBFGS"])
@on_ranks(3, transports=BOTH)
def test_optimizers_and_schedulers(stage, name):
    def optimizer(module):
        groups = [{"params": [p for p in module.parameters() if p.ndim == 2]}]
        return getattr(torch.optim, name)(
            groups, lr=0.01, **{"max_iter": 3} if name == "LBFGS" else {}
        )

    both = Both(mlp(), stage, optimizer)
    for model, update, ranks in (
        (both.model, both.optimizer, [mw.rank()]),
        (both.reference, both.reference_optimizer, range(3)),
    ):
        schedule = torch.optim.lr_scheduler.StepLR(update, 1, 0.5)

        def closure(model=model, update=update, ranks=ranks):
            update.zero_grad()
            loss = sum(model(rows(rank)).square().mean() for rank in ranks) / len(ranks)
            loss.backward()
            return loss if model is both.reference or stage else mw.global_mean(loss.detach(), 1)

        for _ in range(3):
            update.step(closure)
            schedule.step()
    # Muon orthogonalises in bfloat16, where a product that is split rounds differently.
    tolerances = {"rtol": 0, "atol": 1e-3} if name == "Muon" else {}
    ours = [mw.unshard_dtensor(p.data) for p in both.module.parameters()]
    torch.testing.assert_close(ours, [p.data for p in both.reference.parameters()], **tolerances)


@every_stage
@everywhere
def test_a_frozen_base_with_adapters_of_which_one_layer_thaws(stage):
    class Adapted(Towers):
        def forward(self, x):
            return (
                (self.towers[0](x.bfloat16()) + self.towers[2](self.towers[1](x))).square().mean()
            )

    module = Adapted()
    module.towers[0].bfloat16().requires_grad_(False)
    module.towers[1].requires_grad_(False)
    both = Both(module, stage)
    for step in range(5):
        for each in module, both.reference:
            each.towers[1].requires_grad_(step >= 3)
        both.backward(lambda model, rank: model(rows(rank)))
        both.update()
    assert not both.optimizer.state[module.towers[0].weight]


@sharded_stages
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_ranks(2)
def test_master_weights_take_tiny_updates_and_inputs_keep_their_precision(stage, precision):
    class Positions(nn.Linear):
        def forward(self, positions):
            return super().forward(torch.ones(1, 1)), positions - 256

    module = Positions(1, 1, bias=False)
    nn.init.ones_(module.weight)
    model, optimizer = wrap(
        module, stage, lambda m: torch.optim.SGD(m.parameters(), 1e-5), precision=precision
    )
    for _ in range(1000):
        output, offsets = model(torch.tensor([256.0, 257.0]))
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (output.dtype.itemsize, offsets.tolist()) == (2, [0, 1])
    assert module.weight.item() == pytest.approx(0.99, abs=1e-4)


@every_stage
@everywhere
def test_an_overflow_in_one_shard_skips_the_step_everywhere(stage):
    model, optimizer = wrap(mlp(), stage, **{"precision": "fp16"} if stage else {})
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for overflows in True, False:
        spike = model.module[0].weight[6, 0] * (torch.inf if overflows and mw.rank() == 0 else 0)
        scaler.scale(model(rows(mw.rank())).float().mean() + spike).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert torch.equal(mw.unshard_dtensor(model.module[2].bias), mlp()[2].bias) == overflows
        assert scaler.get_scale() == 4


@sharded_stages
@on_ranks(4, transports=BOTH)
def test_a_mesh_of_two_axes_shards_on_the_last(stage):
    both = Both(Towers(), stage, mesh=mw.ProcessMesh([[0, 1], [2, 3]], ["copies", "shards"]))
    for _ in range(2):
        both.backward(along([0], [1, 0], [], [2]))
        both.update()
    assert both.module.towers[0].weight.placements == [mw.Replicate(), mw.Shard(0)]


@every_stage
@pytest.mark.parametrize("name", ["gpt2", "t5"])
@on_ranks(2)
def test_real_models_with_tied_weights(stage, name):
    both, batches = Both(models.build(name), stage, size=0.01), models.batches(name)
    for _ in range(2):
        both.backward(lambda model, rank: model(**batches[rank]).loss)
        both.update()
    fresh = models.build(name)
    for each in both.model, both.reference:
        each.load_state_dict(fresh.state_dict())
    both.backward(lambda model, rank: model(**batches[rank]).loss)


@on_ranks(2)
def test_misuse_is_reported_with_the_parameter_s_name():
    model = mw.DataParallel(Towers(), find_unused_parameters=False)
    with pytest.raises(mw.ModelError, match=r"towers.3.weight"):
        along([0, 1, 2])(model, 0).backward()
    with pytest.raises(mw.ModelError, match=r"towers.3.weight"):
        along([0, 1, 2], [0, 1, 2, 3])(model, mw.rank()).backward()
    along([0, 1, 2, 3])(model, mw.rank()).backward()
    model.module.late = nn.Parameter(torch.ones(1))
    with pytest.raises(mw.ModelError, match="late was added"):
        along([0])(model, 0)
    with pytest.raises(mw.StrategyError, match="stage is 4"):
        wrap(mlp(), 4)


@every_stage
@everywhere
def test_the_analysis_equals_what_the_transport_counted(stage):
    module = nn.Sequential(mlp(5, 301, 7), nn.BatchNorm1d(7))
    (model, optimizer), transport = wrap(module, stage, size=0.01), job.current().transport
    for _ in range(2):
        before = transport.received_bytes
        model(rows(mw.rank())).sum().backward()
        optimizer.step()
        report = mw.comm_analyse(model)
        assert report.total_bytes == transport.received_bytes - before > 0
    row = next(row for row in report.rows if (row.tensor, row.phase) == ("0.0.weight", "gradients"))
    assert (row.collective, row.axis, row.count) == (
        "reduce_scatter" if stage else "all_reduce",
        "dp",
        1,
    )
    assert "messages up to" in str(report)


@pytest.mark.parametrize("pins", [{"sharding": 1}, {"tp": 3}, {"capture": "off"}], ids=str)
@on_ranks(3, transports=BOTH)
def test_the_analysis_of_a_static_model_and_its_plan(pins):
    module, transport = mlp(6, 300, 6), job.current().transport
    batches, strategy = pairs([6], 6, 6), mw.Strategy(clip_grad_norm=1.0, **pins)
    model, _ = mw.to_static(module, batches, F.mse_loss, decaying(module), strategy)
    assert mw.comm_analyse(model).rows == mw.comm_analyse(model.plan).rows
    before = transport.received_bytes
    model(batches[0])
    assert mw.comm_analyse(model).total_bytes == transport.received_bytes - before > 0


def test_a_rank_that_returns_early_leaves_the_others_an_error_that_names_join():
    def train():
        model = mw.DataParallel(Towers())
        for _ in range(5 - 2 * mw.rank()):
            along([0])(model, mw.rank()).backward()

    with pytest.raises(mw.RankError, match=r"(?s)Rank 1 exited.*join\(\)"):
        mw.spawn(train, 2)


@every_stage
@on_ranks(2)
def test_a_backward_pass_that_raised_leaves_nothing_behind(stage):
    both, x = Both(Towers(), stage), rows(0).requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        both.model(x, [0, 1]).backward()
    both.optimizer.zero_grad()
    both.backward(along([0, 1]))
    both.update()


@sharded_stages
@on_ranks(2)
def test_a_deep_copy_of_a_sharded_module_is_a_plain_one(stage):
    both = Both(Towers(), stage)
    copied = copy.deepcopy(both.module)
    assert all(type(parameter) is nn.Parameter for parameter in copied.parameters())
    if mw.rank() == 0:
        assert_close(along([0, 1])(copied, 0), along([0, 1])(both.reference, 0))


@on_ranks(2, transports=["gloo"])
def test_stage_three_gathers_in_bounded_units_and_frees_them():
    module, alive = mlp(*[64] * 13), []
    unit = 2 * module[0].weight.nbytes
    model, _ = wrap(module, 3, size=unit / 2**20)
    lend = model.lend

    def noting(*arguments):
        value = lend(*arguments)
        alive.append((weakref.ref(value.untyped_storage()), value.nbytes))
        held = {id(storage()): size for storage, size in alive if storage() is not None}
        assert sum(held.values()) <= 2 * unit + 12 * module[0].bias.nbytes
        return value

    model.lend = noting
    model(torch.ones(3, 64)).sum().backward()
    assert all(storage() is None for storage, _ in alive)
    report = mw.comm_analyse(model)
    gathers = [message for message in model.ledger if message[0].collective == "all_gather"]
    assert max(sum(item.received_bytes for item in message) for message in gathers) == unit // 2
    assert {row.count for row in report.rows} == {1}


@every_stage
@on_ranks(2)
def test_layers_large_enough_for_the_measured_kernels(stage):
    both = Both(mlp(5, 700, 700, 3), stage, size=1)
    for _ in range(2):
        both.backward(lambda model, rank: model(rows(rank).expand(4, -1, -1)).square().mean())
        both.update()


@on_ranks(2)
def test_a_write_that_would_be_lost_is_an_error():
    model, _ = wrap(module := mlp(), 3)
    module[0].weight.data[1] = 0
    assert not module[0].weight[1].any()
    module[0].weight.data[2].zero_()
    with pytest.raises(mw.ModelError, match=r"view of 0\.weight"):
        model(rows(0)).sum().backward()


@on_ranks(2)
def test_a_closure_inside_join_is_refused():
    model, optimizer = wrap(mlp(), 3)
    with pytest.raises(mw.ModelError, match="closure"), model.join():
        optimizer.step(lambda: None)


@on_ranks(2)
def test_a_batch_norm_that_could_not_be_synchronised_is_refused():
    module = nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2))
    with pytest.raises(mw.ModelError, match=r"(?s)1 is a SyncBatchNorm.*to_static"):
        mw.DataParallel(module)
