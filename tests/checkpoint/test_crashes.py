"""Whatever stops a save or an export, the folder holds the earlier state or the new one."""

import contextlib
import errno
import io
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import meshwright as mw
from meshwright.checkpoint import files, offline
from tests.checkpoint.support import barrier, contents, refused
from tests.support import BOTH, on_ranks


@contextlib.contextmanager
def at_each_write(event):
    """Calls `event(name, subject)` before each change to the disk, and within each write."""

    class File(io.FileIO):
        def write(self, data):
            half = super().write(data[: len(data) // 2])
            event("write", self.name)
            return half + super().write(data[half:])

    def opening(path, mode):
        if mode == "rb":
            return open(path, mode)
        event("open", path)
        return File(path, mode)

    def watched(name, usual):
        def call(subject, *args, **kwargs):
            event(name, subject)
            return usual(subject, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "open", opening, raising=False)
        for name in "mkdir", "fsync", "replace", "unlink", "rmdir":
            patch.setattr(os, name, watched(name, getattr(os, name)))
        yield


def failing_at(point, fault):
    count = itertools.count()
    return at_each_write(lambda *_: next(count) == point and fault())


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def layer(version):
    module = torch.nn.Linear(3, 5)
    for parameter in module.parameters():
        parameter.data.fill_(version)
    if mw.world_size() > 1:
        mesh = mw.ProcessMesh(list(range(mw.world_size())))
        module.weight = mw.shard_tensor(module.weight, mesh, [mw.Shard(0)])
    return module


def version_of(module, *others):
    (version,) = {*module.weight.flatten().tolist(), *module.bias.tolist(), *others}
    return version


def save(path, version):
    mw.save(path, {"model": layer(version), "version": version})


def load(path):
    module = layer(-1)
    if mw.has_checkpoint(path):
        return version_of(module, mw.load(path, {"model": module})["version"])
    return None


def export(path, version):
    mw.export(path, layer(version), max_file_size=40)


def export_whole(path, version):
    mw.export(path, layer(version))


def load_export(path):
    mw.load_pretrained(module := layer(-1), path)
    return version_of(module)


def is_killed(point, write, path):
    if not (child := os.fork()):
        try:
            with failing_at(point, kill):
                write(path, 2)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == signal.SIGKILL


CHANGES = {
    "first save": (None, save, load),
    "second save": (save, save, load),
    "index over index": (export, export, load_export),
    "index over file": (export_whole, export, load_export),
    "file over index": (export, export_whole, load_export),
}


@pytest.mark.parametrize("change", CHANGES)
@on_ranks(1)
def test_a_kill_at_each_write_leaves_the_old_or_the_new(change, tmp_path):
    first, write, read = CHANGES[change]
    found = []
    for point in itertools.count():
        path = tmp_path / str(point)
        if first:
            first(path, 1)
        killed = is_killed(point, write, path)
        found.append(read(path))
        write(path, 3)
        assert read(path) == 3
        if write is save:
            assert len(contents(path)) == 2
        if not killed:
            break
    assert [key for key, _ in itertools.groupby(found)] == [first and 1, 2]
    assert len(found) > 10


@pytest.mark.parametrize("write", [save, export])
@on_ranks(2, transports=BOTH)
def test_a_full_disk_at_each_write_is_an_error_on_all_ranks_and_loses_nothing(write, tmp_path):
    read, errors = load if write is save else load_export, 0
    for victim in range(2):
        for point in itertools.count():
            path, count, error = tmp_path / f"{victim}-{point}", itertools.count(), ""
            write(path, 1)
            before = contents(path)
            barrier()
            own = point if mw.rank() == victim else -1
            try:
                with at_each_write(lambda *_: next(count) == own and fill_disk()):  # noqa: B023
                    write(path, 2)
            except mw.StorageError as caught:
                error = str(caught)
            assert mw.all_reduce(torch.tensor(int(bool(error)))) in (0, 2)
            assert not error or ("No space left" in error and str(tmp_path) in error)
            errors += bool(error)
            if read(path) != 2:
                assert error and read(path) == 1
                assert before.items() <= contents(path).items()
                assert write is export or before == contents(path)
            if not mw.all_reduce(torch.tensor(int(next(count) > own >= 0))):
                break
    assert errors > 15


def save_and_die(path, victim, point):
    save(path, 1)
    with failing_at(point if mw.rank() == victim else -1, kill):
        save(path, 2)


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_of_either_rank_at_each_write_leaves_the_old_or_the_new(victim, tmp_path):
    found = []
    for point in itertools.count():
        try:
            mw.spawn(save_and_die, 2, [tmp_path / str(point), victim, point])
            break
        except mw.RankError:
            found.append(load(tmp_path / str(point)))
            offline.verify(tmp_path / str(point))
    assert len(found) > 4
    assert [key for key, _ in itertools.groupby(found)] == ([1] if victim else [1, 2])


def test_all_is_on_the_disk_before_the_commit_and_the_commit_before_the_old_goes(tmp_path):
    def note(name, subject):
        subject = os.readlink(f"/proc/self/fd/{subject}") if name == "fsync" else subject
        events.append((name, Path(subject)))

    events = []
    save(tmp_path, 1)
    with at_each_write(note):
        save(tmp_path, 2)
    names = [name for name, _ in events]
    commit = names.index("replace")
    assert names.count("replace") == 1
    for at, (name, path) in enumerate(events[:commit]):
        if name in ("open", "write", "mkdir") and path != tmp_path:
            assert {("fsync", path), ("fsync", path.parent)} <= {*events[at:commit]}
    assert ("fsync", tmp_path) in events[commit : names.index("unlink")]


def test_the_users_files_in_the_folder_are_not_touched(tmp_path):
    for name in "notes.txt", "manifest.json", "rank-00000.safetensors", "meshwright-old/data":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    own = contents(tmp_path)
    save(tmp_path, 1)
    inside = next(tmp_path.glob("*/rank-*")).with_name("remark.txt")
    inside.write_text("mine")
    save(tmp_path, 2)
    assert (own | {inside: b"mine"}).items() <= contents(tmp_path).items()
    assert len(contents(tmp_path)) == len(own) + 3
    with refused("Cannot create the folder .*notes.txt"):
        save(tmp_path / "notes.txt", 1)


@on_ranks(2)
def test_a_background_save_does_not_wait_for_the_disk(tmp_path):
    def slow(*_):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    module = layer(1)
    with at_each_write(slow):
        first = mw.save(tmp_path / "a", {"model": module, "version": 1}, wait=False)
        module.load_state_dict(layer(2).state_dict())
        second = mw.save(tmp_path / "b", {"model": module, "version": 2}, wait=False)
        module.load_state_dict(layer(3).state_dict())
        assert not first.done() and not second.done()
        barrier()
        (tmp_path / "go").touch()
        assert [load(tmp_path / "a"), load(tmp_path / "b")] == [1, 2]


@on_ranks(2)
def test_an_error_in_the_background_reaches_every_rank(tmp_path):
    save(tmp_path, 1)
    with failing_at(2 if mw.rank() else -1, fill_disk), refused("rank-00001.*No space left"):
        mw.save(tmp_path, {"model": layer(2)}, wait=False).result()
    with failing_at(2 if mw.rank() else -1, fill_disk):
        mw.save(tmp_path, {"model": layer(2)}, wait=False)
        assert load(tmp_path) == 1
    with refused("An earlier save failed in the background"):
        save(tmp_path, 3)
    assert load(tmp_path) == 3


EXITING = """
import os, sys, time, torch, meshwright as mw
fsync, os.fsync = os.fsync, lambda descriptor: (time.sleep(0.1), fsync(descriptor))
weight = torch.zeros(3)
for name in sys.argv[1:]:
    future = mw.save(name, {"weight": weight.add_(1)}, wait=False)
"""


def test_exit_waits_for_background_saves_and_fails_if_one_did(tmp_path):
    (tmp_path / "script.py").write_text(EXITING)
    command = [Path(sys.executable).with_name("meshwright"), "run", "-n", "2", "script.py"]
    result = subprocess.run(
        [*command, "a", "b", "script.py/c"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "a save failed in the background. Cannot create the folder" in result.stderr
    for name, expected in ("a", 1), ("b", 2):
        mw.load(tmp_path / name, {"weight": (weight := torch.zeros(3))})
        assert weight.tolist() == [expected] * 3
