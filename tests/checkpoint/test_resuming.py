import functools

import pytest
import torch

import meshwright as mw
from tests.checkpoint.support import Run, assert_equal, whole
from tests.support import BOTH, on_ranks

STRATEGIES = ["parallel", 1, 3, {"dp": 2, "sharding": 1}, {"tp": 2}, {"capture": "off"}]
STRATEGIES += [{"pp": 2, "micro_batches": 2}]


@pytest.mark.parametrize("how", STRATEGIES, ids=str)
@on_ranks(2)
def test_a_resumed_run_with_dropout_is_bit_equal_to_one_that_went_on(how, tmp_path):
    run = Run(how, seed=mw.rank(), dropout=0.3).train(5)
    mw.save(tmp_path, run.state | {"step": 5})
    expected = run.train(5).snapshot()
    resumed = Run(how, seed=7, dropout=0.3)
    assert mw.load(tmp_path, resumed.state) == {"step": 5}
    assert_equal(resumed.train(5).snapshot(), expected)
    mw.load(tmp_path, run.state)  # back in time, in the middle of a loop
    assert_equal(run.train(5).snapshot(), expected)


def with_dropout(path, seed):
    run = Run({}, seed=seed, dropout=0.3, num_workers=1)
    mw.load(path, run.state) if mw.has_checkpoint(path) else mw.save(path, run.train(5).state)
    return run.train(5).snapshot()


@pytest.mark.long
def test_new_processes_go_on_bit_for_bit_even_without_the_cache_of_timings(tmp_path, monkeypatch):
    expected = mw.spawn(with_dropout, 2, [tmp_path, 0])
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    assert_equal(mw.spawn(with_dropout, 2, [tmp_path, 1]), expected)


def save_and_go_on(how, path):
    run = Run(how).train(4)
    mw.save(path, run.state)
    return run.snapshot(), run.train(4).snapshot()


def resume(how, path, saved, later):
    run = Run(how, seed=1)
    mw.load(path, run.state)
    assert_equal(run.snapshot(), saved)
    torch.testing.assert_close(run.train(4).snapshot(), later, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("how", [{"dp": 2, "tp": 2, "sharding": 3}, 2], ids=str)
def test_four_ranks_resume_on_three_and_on_one_under_other_strategies(ranks, how, tmp_path):
    expected = ranks(4).run(save_and_go_on, how, tmp_path / "here")[0]
    moved = (tmp_path / "here").rename(tmp_path / "there")
    for other in {"dp": 3, "sharding": 3}, 3, "parallel":
        ranks(3).run(resume, other, moved, *expected)
    resume("plain", moved, *expected)


def test_one_process_resumes_on_three_ranks(ranks, tmp_path):
    ranks(3).run(resume, {"tp": 3}, tmp_path, *save_and_go_on("plain", tmp_path))


def test_a_pipeline_resumes_without_one_and_the_other_way_round(ranks, tmp_path):
    expected = ranks(2).run(save_and_go_on, {"pp": 2}, tmp_path)[0]
    ranks(3).run(resume, {"dp": 3, "sharding": 3}, tmp_path, *expected)
    resume("plain", tmp_path, *expected)
    ranks(2).run(resume, {"pp": 2}, tmp_path, *save_and_go_on("plain", tmp_path))


@on_ranks(2)
def test_the_loss_scale_goes_on_under_another_strategy(tmp_path):
    run = Run({"dp": 2, "precision": "fp16"})
    start = run.model.loss_scale
    run.model(torch.ones(12, 5), torch.full((12, 3), 1e4))  # its gradients overflow
    mw.save(tmp_path, run.state)
    resumed = Run({"tp": 2, "precision": "fp16"})
    mw.load(tmp_path, resumed.state)
    assert resumed.model.loss_scale == run.model.loss_scale < start


def matrices(module):
    return [p for p in module.parameters() if p.ndim == 2]


OPTIMIZERS = {
    "sgd": lambda m: torch.optim.SGD(m.parameters(), 0.05, momentum=0.9),
    "adafactor": lambda m: torch.optim.Adafactor(m.parameters()),
    "muon": lambda m: torch.optim.Muon(matrices(m)),
    "nadam": lambda m: torch.optim.NAdam(m.named_parameters()),
    "adagrad": lambda m: torch.optim.Adagrad(m.parameters()),
    "asgd": lambda m: torch.optim.ASGD(m.parameters()),
    "tensor rate": lambda m: torch.optim.Adam(m.parameters(), torch.tensor(0.01), amsgrad=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(3)
def test_any_optimizer_resumes(name, tmp_path):
    for how in 3, {"dp": 3, "sharding": 3}:
        build = functools.partial(Run, how, optimizer=OPTIMIZERS[name])
        run = build().train(2)
        mw.save(tmp_path, run.state)
        saved, later = run.snapshot(), run.train(2).snapshot()
        resumed = build(seed=1)
        mw.load(tmp_path, resumed.state)
        assert_equal(resumed.snapshot(), saved)
        assert_equal(resumed.train(2).snapshot(), later)


@on_ranks(2, transports=BOTH)
def test_background_saves_hold_the_state_at_their_calls(tmp_path):
    run, saved, futures = Run(3), [], []
    for name in "abc":
        saved.append(run.train(1).snapshot())
        futures.append(mw.save(tmp_path / name, run.state, wait=False))
    run.train(1)
    assert [future.result() for future in futures] == [None] * 3
    for name, expected in zip("abc", saved, strict=True):
        mw.load(tmp_path / name, run.state)
        assert_equal(whole(run.snapshot()), expected)
