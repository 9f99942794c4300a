"""A checkpoint's folder. Data is written aside, and renaming the manifest commits it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from meshwright.checkpoint import files, manifest
from meshwright.checkpoint.manifest import Manifest
from meshwright.errors import ArgumentError, CheckpointError, MissingFileError

_DRAFT = "manifest.draft"


def absolute(path: str | os.PathLike[str]) -> Path:
    """A background save must not follow a later change of the working directory."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"The path is {path!r}.\nGive the name of a folder.")
    return Path(path).expanduser().absolute()


def create(folder: Path) -> None:
    with files.naming(folder, "create the folder"):
        new = [each for each in (folder, *folder.parents) if not each.exists()]
        folder.mkdir(parents=True, exist_ok=True)
    for each in new:
        files.sync_folder(each.parent)


@contextlib.contextmanager
def locked(folder: Path, to_write: bool) -> Iterator[None]:
    """Keep another job from removing the data that this one writes or reads."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked worker has a copy
        yield


def begin(folder: Path) -> str:
    """Make room, and a new folder for data. Returns its name."""
    tidy(folder)
    name = f"meshwright-{secrets.token_hex(8)}"
    with files.naming(folder / name, "create the folder"):
        (folder / name).mkdir()
    return name


def commit(folder: Path, name: str, contents: Manifest) -> None:
    data, draft = contents.encode(), folder / name / _DRAFT
    with files.creating(draft) as file:
        file.write(data)
    manifest.parse(draft)  # what cannot be read must not replace what can
    files.sync_folder(folder / name)
    files.sync_folder(folder)
    with files.naming(folder / manifest.NAME, "write"):
        os.replace(draft, folder / manifest.NAME)
    files.sync_folder(folder)
    _remove([each for each in _data_folders(folder) if each.name != name])


def tidy(folder: Path) -> None:
    """Remove what failed saves left. While the manifest is in doubt, nothing goes."""
    with contextlib.suppress(CheckpointError):
        found = _data_folders(folder)
        try:
            used = {Path(name).parent.name for name in manifest.read(folder).files}
        except MissingFileError:
            used = set()
        if unused := [each for each in found if each.name not in used]:
            files.sync_folder(folder)  # the manifest that was just read must be the one that lasts
            _remove(unused)


def _data_folders(folder: Path) -> list[Path]:
    with files.naming(folder, "list"):
        named = (each for each in folder.iterdir() if re.fullmatch(manifest.DATA_FOLDER, each.name))
        return [each for each in named if each.is_dir() and not each.is_symlink()]


def _remove(folders: list[Path]) -> None:
    """Only files of ours go. What cannot be removed now is tried again by the next save."""
    for folder in folders:
        with contextlib.suppress(OSError):
            for path in list(folder.iterdir()):
                if path.name == _DRAFT or re.fullmatch(manifest.DATA_FILE, path.name):
                    path.unlink()
            folder.rmdir()
