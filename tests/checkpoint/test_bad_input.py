import json
import random

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.checkpoint import files, manifest, offline
from meshwright.randomness import RandomState
from tests.checkpoint.support import Net, Run, assert_equal, changing_files, contents, refused
from tests.support import on_ranks


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def data(folder):
    return next(folder.glob("*/rank-00001.safetensors"))


def index(folder):
    return folder / manifest.NAME


def edit(change):
    """A change of the manifest that has the right checksum."""

    def apply(folder):
        document = json.loads(index(folder).read_bytes())
        del document["checksum"]
        change(document)
        checksum = files.checksum(json.dumps(document, separators=(",", ":")).encode())
        index(folder).write_text(json.dumps(document | {"checksum": checksum}))

    return apply


def grow(folder):
    with open(index(folder), "ab") as file:
        file.truncate(manifest.LIMIT_BYTES + 1)


def first(document):
    return document["tensors"]["model/weights/first.weight"]


FAULTS = {
    "flipped data": (lambda f: flip(data(f), -9), "rank-00001.safetensors is damaged: the data"),
    "flipped header": (lambda f: flip(data(f), 30), "rank-00001.safetensors is damaged: its head"),
    "cut": (lambda f: data(f).write_bytes(data(f).read_bytes()[:-1]), "rank-00001.* bytes instead"),
    "missing": (lambda f: data(f).unlink(), "Cannot read .*rank-00001.safetensors"),
    "no manifest": (lambda f: index(f).unlink(), "meshwright-checkpoint.json is missing"),
    "flipped manifest": (lambda f: flip(index(f), -3000), "checkpoint.json is damaged"),
    "cut manifest": (lambda f: index(f).write_text('{"format'), "checkpoint.json is damaged"),
    "deep manifest": (lambda f: index(f).write_text("[" * 10**5), "checkpoint.json is damaged"),
    "large manifest": (grow, "checkpoint.json is damaged: .* the limit is 268435456"),
    "newer": (edit(lambda d: d.update(format=2)), "newer format 2"),
    "outside": (edit(lambda d: d["files"][0].update(name="../x")), "points to '../x', outside"),
    "gap": (edit(lambda d: first(d)["pieces"].pop()), "pieces of model/weights/first.weight"),
    "dtype": (edit(lambda d: first(d).update(dtype="load")), "'load' is no dtype"),
    "no state": (edit(lambda d: d["entries"]["optimizer"].update(states=[3])), "optimizer cannot"),
    "no streams": (edit(lambda d: d["process"].update(states=[{}], of_rank=[])), "random state"),
}


@pytest.mark.parametrize("fault", FAULTS)
@on_ranks(2)
def test_damage_is_named_on_every_rank_and_nothing_changes(fault, tmp_path):
    run, (damage, message) = Run(3).train(1), FAULTS[fault]
    mw.save(tmp_path, run.state)
    with changing_files() as is_mine:
        if is_mine:
            damage(tmp_path)
    before = run.train(1).snapshot(), run.loader.position(), RandomState.read()
    with pytest.raises(mw.CheckpointError, match=message):
        mw.load(tmp_path, run.state)
    assert_equal(run.snapshot(), before[0])
    assert (run.loader.position(), RandomState.read()) == before[1:]


def test_no_flipped_byte_goes_unnoticed(tmp_path):
    run, chance = Run("plain").train(1), random.Random(0)
    mw.save(tmp_path, run.state)
    for path, original in contents(tmp_path).items():
        for position in chance.sample(range(len(original)), 40):
            flip(path, position)
            for read in offline.verify, lambda folder: mw.load(folder, run.state):
                with refused(path.name):
                    read(tmp_path)
            path.write_bytes(original)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "more", nn.Linear(1, 1)), "Missing there: more.weight, more.bias"),
        (lambda m: delattr(m, "unused"), "Extra there: unused"),
        (lambda m: setattr(m, "last", nn.Linear(14, 4)), r"last.weight .* \(4, 14\), but \(3, 14"),
        (lambda m: setattr(m, "shift", torch.arange(14)), "shift of model is torch.int64"),
    ],
    ids=["missing", "extra", "shape", "dtype"],
)
@on_ranks(2)
def test_a_model_that_does_not_fit_on_one_rank_is_refused_on_all(change, message, tmp_path):
    mw.save(tmp_path, {"model": Net()})
    module = Net()
    if mw.rank():
        change(module)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with refused(message):
        mw.load(tmp_path, {"model": module})
    assert_equal(module.state_dict(), before)


def test_an_object_that_refuses_its_state_leaves_the_others_as_they_were(tmp_path):
    class Picky:
        count = 0

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            assert state["count"] == self.count, "another count"

    run, picky = Run("plain").train(1), Picky()
    mw.save(tmp_path, run.state | {"picky": picky})
    before, position, picky.count = run.train(1).snapshot(), run.loader.position(), 1
    with refused("picky refused its saved state: AssertionError: another count"):
        mw.load(tmp_path, run.state | {"picky": picky})
    assert_equal(run.snapshot(), before)
    assert run.loader.position() == position


def test_a_plan_that_cannot_be_read_does_not_keep_the_tensors_from_loading(tmp_path):
    run, resumed = Run({}).train(1), Run({}, seed=1)
    mw.save(tmp_path, run.state)
    edit(lambda d: d["entries"]["model"]["states"][0]["run"].update(decisions={"a": 1}))(tmp_path)
    with pytest.warns(mw.CheckpointWarning, match="saved plan of model cannot be used"):
        mw.load(tmp_path, resumed.state)
    assert_equal(resumed.snapshot(), run.snapshot())


def test_wrong_entries_are_refused(tmp_path):
    run = Run("plain").train(1)
    mw.save(tmp_path, run.state)
    for state, message in [
        ({"net": run.model}, "no model called net. It holds model"),
        ({"optimizer": torch.optim.SGD(run.module.parameters())}, "a SGD, but a AdamW"),
        ({"model": Net().to("meta")}, "on the meta device"),
        (run.model, "state must map names to objects"),
    ]:
        with refused(message):
            mw.load(tmp_path, state)


@on_ranks(2)
def test_a_state_that_cannot_be_saved_leaves_the_earlier_checkpoint(tmp_path):
    mw.save(tmp_path, {"step": 1})
    before, loop = contents(tmp_path), []
    loop.append(loop)
    for state, message in [
        ({"hook": print if mw.rank() else None}, "hook is of type builtin_function"),
        ({"loop": loop}, "holds itself"),
        ({"loader": torch.utils.data.DataLoader([1])}, "plain DataLoader"),
        ({"model": nn.Linear(1, 1, device="meta")}, "on the meta device"),
        ({f"rank {mw.rank()}": 1}, "Pass the same on all ranks"),
    ]:
        with refused(message):
            mw.save(tmp_path, state)
    assert contents(tmp_path) == before


@on_ranks(2)
def test_ranks_that_do_not_share_the_folder_are_told_so(tmp_path):
    own = tmp_path / str(mw.rank())
    mw.save(tmp_path / "0", {"weight": torch.ones(1)})
    before = contents(tmp_path)
    with refused("Rank 1 does not see the folder"):
        mw.save(own, {"weight": torch.zeros(1)})
    assert contents(tmp_path) == before
    for call in mw.has_checkpoint, lambda path: mw.load(path, {}):
        with refused("Rank 0 sees .*, but rank 1 does not"):
            call(own)
    mw.save(tmp_path / "1", {"weight": torch.ones(1)})
    with refused("see different checkpoints"):
        mw.load(own, {})


@on_ranks(2)
def test_a_save_on_rank_zero_alone_is_an_error_and_no_hang(tmp_path):
    with refused("mw.save"):
        mw.all_reduce(torch.ones(1)) if mw.rank() else mw.save(tmp_path, {})
    assert not contents(tmp_path)
