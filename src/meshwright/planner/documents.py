"""Reading and writing JSON, TOML and YAML files, with errors that name the file and the field."""

from __future__ import annotations

import collections
import difflib
import json
import os
import re
import reprlib
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import pydantic
import yaml

from meshwright.errors import ArgumentError, ClusterError, MissingFileError, StorageError

T = TypeVar("T")
Place = str | os.PathLike[str]

MOST_BYTES = {".json": 64 << 20, ".toml": 64 << 10, ".yaml": 64 << 10, ".yml": 64 << 10}


def _unique(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
    return table


class _Loader(yaml.BaseLoader):
    """Every scalar stays text, so that `010` and `1e3` mean what the field says they mean."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, 0) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


_PARSERS: dict[str, Callable[[bytes], Any]] = {
    "JSON": lambda data: json.loads(data, object_pairs_hook=_unique),
    "TOML": lambda data: tomllib.loads(data.decode("utf-8-sig")),
    "YAML": lambda data: yaml.load(data, _Loader),
}


def path_of(place: Place) -> Path:
    if not isinstance(place, str | os.PathLike):
        raise ArgumentError(f"Expected the path of a file, but got {reprlib.repr(place)}.")
    return Path(place).expanduser()


def suffix_of(place: Place) -> str:
    suffix = path_of(place).suffix.lower()
    if suffix not in MOST_BYTES:
        raise ClusterError(
            f"The format of {place} is unknown.\nEnd its name in .json, .toml or .yaml."
        )
    return suffix


class Document:
    """The table at the top of a file. `suffix` gives the format, whatever the file is called."""

    def __init__(self, place: Place, error: type[Exception], suffix: str | None = None) -> None:
        self.path, self._error = path_of(place), error
        if not self.path.is_file():
            raise MissingFileError(f"There is no file {self.path}.")
        suffix = suffix or suffix_of(place)
        language, most = suffix[1:].replace("yml", "yaml").upper(), MOST_BYTES[suffix]
        if self.path.stat().st_size > most:
            self.refuse(
                f"it is larger than {most >> 10:,} KiB, the most that is read of {language}"
            )
        try:
            self.table: dict[str, Any] = _PARSERS[language](self.path.read_bytes())
        except RecursionError:
            self.refuse("it is nested too deeply")
        except OSError as failure:
            self.refuse(f"it cannot be read: {failure.strerror}")
        except UnicodeError:
            self.refuse("it is not UTF-8 text", "Save it in that encoding.")
        except (ValueError, yaml.YAMLError) as failure:
            self.refuse(f"it is not valid {language}: {' '.join(str(failure).split())[:300]}")
        if not isinstance(self.table, dict):
            found = "is empty" if self.table is None else f"holds {reprlib.repr(self.table)}"
            self.refuse(f"it {found}", "Expected a table of named fields.")

    def refuse(self, problem: str, advice: str = "") -> NoReturn:
        raise self._fault(problem, advice) from None

    def _fault(self, problem: str, advice: str = "") -> Exception:
        return self._error(f"{self.path}: {problem}.\n{advice}".strip())

    def read(self, kind: type[T], table: Any = None) -> T:
        """The table as a `kind`, which is any type that pydantic checks."""
        adapter = pydantic.TypeAdapter(kind)
        try:
            return adapter.validate_python(self.table if table is None else table)
        except pydantic.ValidationError as error:
            # A misspelt key also leaves a field missing; the key is the cause.
            first = min(error.errors(), key=lambda item: item["type"] not in _UNKNOWN)
            raise self._explain(first, adapter) from None

    def _explain(self, first: Any, adapter: pydantic.TypeAdapter[Any]) -> Exception:
        *parents, last = first["loc"] or ("the file",)
        name = field_name(first["loc"])
        if first["type"] in _UNKNOWN:
            known = _fields_at(adapter.json_schema(), parents)
            close = difflib.get_close_matches(str(last).lower(), known, 1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            return self._fault(
                f"there is no field {name}", f"{hint}The fields are {', '.join(known)}."
            )
        if first["type"].startswith("missing"):
            return self._fault(f"{name} is missing")
        expected = re.sub("^(Input should be|Value error,) ", "", first["msg"])
        if first["type"] in ("model_type", "dataclass_type", "dict_type"):
            expected = "a table of named fields"
        return self._fault(f"{name} is {reprlib.repr(first['input'])}", f"Expected {expected}.")


_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")


def field_name(location: Sequence[str | int]) -> str:
    """
    >>> field_name(["machines", 0, "devices"])
    'machines[0].devices'
    """
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in location)
    return "".join(parts).lstrip(".")


def _fields_at(root: dict[str, Any], location: Sequence[str | int]) -> list[str]:
    def resolved(schema: Any) -> Any:
        schema = schema.get("anyOf", [schema])[0]
        return root["$defs"][schema["$ref"].split("/")[-1]] if "$ref" in schema else schema

    schema = resolved(root)
    for part in location:
        schema = resolved(schema.get("properties", {}).get(part) or schema.get("items", {}))
    return list(schema.get("properties", ()))


def write(place: Place, text: str) -> None:
    """Replace a file at one stroke, so that a failure leaves the old one."""
    path = path_of(place).resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, "utf-8")  # a pipe or a device is written to, not replaced
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, "utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"{place} cannot be written: {error.strerror}.") from None
