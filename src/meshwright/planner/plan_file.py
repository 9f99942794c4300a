"""The file of a plan. Every version that has been released must open for ever."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated, Any, Literal

import xxhash
from pydantic import BaseModel, Field

from meshwright.comm.ledger import Item, Label, Ledger
from meshwright.errors import PlanError
from meshwright.planner.decisions import Decisions
from meshwright.planner.documents import Document, Place
from meshwright.planner.machine.cluster import Cluster
from meshwright.planner.machine.cluster_file import Number
from meshwright.planner.outline import Outline
from meshwright.planner.plan import ParameterRow, Plan, Rejection, StageRow
from meshwright.report.page import Bar, Sample

FORMAT, VERSION = "meshwright plan", 1

_Degree = Annotated[int, Field(ge=1), Number]
_Whole = Annotated[int, Field(ge=0, lt=1 << 80), Number]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]


class _Recipe(BaseModel, extra="forbid"):
    """What a job runs. It is no place for edits, since a wrong split could give wrong results."""

    decisions: dict[str, Any]
    homes: tuple[tuple[_Whole, ...], ...]
    checksum: str


class _Plan(BaseModel, extra="forbid"):
    dp: _Degree
    tp: _Degree
    pp: _Degree
    sharding: Annotated[int, Field(ge=0, le=3), Number]
    micro_batches: _Degree
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero-bubble"] | None
    interleave: _Degree
    recompute: Literal["none", "selective", "full"]
    recomputed_blocks: tuple[_Whole, _Whole]
    precision: Literal["bf16", "fp16"] | None
    mesh: dict[str, _Degree]
    step_seconds: _Amount | None
    peak_bytes: _Whole | None
    limit_bytes: _Whole | None
    samples_per_second: _Amount | None
    tokens_per_second: _Amount | None
    utilization: _Amount | None
    lower_bound: _Amount | None
    gap: _Amount | None
    time: dict[str, _Amount]
    memory: dict[str, _Whole]
    traffic_by_axis: dict[str, _Whole]
    parameters: tuple[ParameterRow, ...]
    stages: tuple[StageRow, ...]
    gathered: dict[str, _Whole]
    eager_reason: str | None
    lost: str | None
    ledger: list[tuple[str, str, str, str, _Whole, _Degree]]
    recipe: _Recipe | None


class _File(_Plan):
    format: str
    version: int
    cluster: Cluster | None
    outline: Outline | None
    rejected: tuple[Rejection, ...]
    timeline: tuple[Bar, ...]
    memory_over_time: tuple[Sample, ...]
    alternatives: list[_Plan]


_FIELDS = {field.name for field in dataclasses.fields(Plan)}
_NAMED_ROWS = "parameters", "stages", "rejected"


def _checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def _table(plan: Plan, kind: type[_Plan]) -> dict[str, Any]:
    table: dict[str, Any] = {name: getattr(plan, name, None) for name in kind.model_fields}
    table |= {name: [r._asdict() for r in table[name]] for name in _NAMED_ROWS if name in table}
    table["ledger"] = [(*item.label, *item[1:], count) for (item,), count in plan.ledger.items()]
    if plan.decisions is not None:
        recipe = {"decisions": plan.decisions.to_json(), "homes": plan.homes}
        table["recipe"] = recipe | {"checksum": _checksum([*recipe.values(), plan.precision])}
    return table


def text(plan: Plan) -> str:
    """One field a line."""
    table = {"format": FORMAT, "version": VERSION}
    table |= {name: value for name, value in _table(plan, _File).items() if name not in table}
    fields: dict[str, Any] = table | {
        "cluster": plan.cluster and dataclasses.asdict(plan.cluster),
        "outline": plan.outline and plan.outline._asdict(),
        "alternatives": [_table(other, _Plan) for other in plan.alternatives],
    }
    lines = (
        f'"{name}": {json.dumps(value, separators=(",", ":"))}' for name, value in fields.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read(path: Place) -> Plan:
    document = Document(path, PlanError, ".json")
    version = document.table.get("version")
    if document.table.get("format") != FORMAT:
        document.refuse(f"format is not {FORMAT!r}", "Give a file that Plan.save wrote.")
    if version != VERSION or isinstance(version, bool):
        document.refuse(
            f"version is {version!r:.40}, and this release reads version {VERSION}",
            "Upgrade meshwright, or make the plan again.",
        )
    file = document.read(_File)
    shared = {"cluster": file.cluster, "outline": file.outline}
    others = tuple(
        _plan(document, other, f"alternatives[{at}].", shared)
        for at, other in enumerate(file.alternatives)
    )
    return _plan(document, file, "", {"alternatives": others})


def _plan(document: Document, saved: _Plan, prefix: str, more: dict[str, Any]) -> Plan:
    fields = {name: value for name, value in saved if name in _FIELDS} | more
    fields["ledger"] = Ledger({(Item(Label(*row[:2]), *row[2:5]),): row[5] for row in saved.ledger})
    if (recipe := saved.recipe) is None:
        return Plan(**fields)
    if recipe.checksum != _checksum([recipe.decisions, recipe.homes, saved.precision]):
        document.refuse(
            f"{prefix}recipe, or the precision that it is for, does not match its checksum",
            "Expected it as it was saved. For another plan, pin fields of Strategy.",
        )
    decisions = Decisions.from_json(recipe.decisions)
    for name, value in decisions.settings.items():
        if fields[name] != value:
            document.refuse(
                f"{prefix}{name} is {fields[name]!r}, but the recipe is for {value!r}",
                "Expected it as it was saved. For another plan, pin fields of Strategy.",
            )
    if fields["outline"] is None or len(fields["outline"].inputs) != len(decisions.inputs):
        document.refuse("outline.inputs does not list the inputs of the recipe")
    return Plan(**fields, decisions=decisions, homes=recipe.homes)
