"""Our own cluster file: counts, a device and two links, each of which a preset may supply."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PlainSerializer

from meshwright.planner.documents import Document
from meshwright.planner.machine.hardware import MOST_DEVICES, Device, Link, Preset, preset_named
from meshwright.planner.machine.units import FLOPS, RATE, SIZE, TIME, Unit


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number")
    return value


def _positive(value: float) -> float:
    if value < 1:
        raise ValueError("a positive quantity")
    return value


def _quantity(unit: Unit, kind: type = float) -> tuple[Any, Any]:
    return BeforeValidator(lambda text: kind(unit.read(text))), PlainSerializer(unit.write)


Number = BeforeValidator(_not_a_truth_value)
_Count = Annotated[int, Field(ge=1, le=MOST_DEVICES), Number]
_Share = Annotated[float, Field(gt=0, le=1), Number, PlainSerializer(lambda share: float(share))]
_Size = Annotated[int, *_quantity(SIZE, round), AfterValidator(_positive)]
_Rate = Annotated[float, *_quantity(RATE), AfterValidator(_positive)]
_Flops = Annotated[float, *_quantity(FLOPS), AfterValidator(_positive)]
_Time = Annotated[float, *_quantity(TIME)]


class _Table(BaseModel, extra="forbid", defer_build=True):
    """A field that is left out stays as the preset or the default has it."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}


class _Device(_Table):
    name: Annotated[str, Field(max_length=200)] | None = None
    memory_bytes: _Size | None = Field(None, alias="memory")
    flops: _Flops | None = None
    half_flops: _Flops | None = None
    memory_bandwidth: _Rate | None = None
    product_efficiency: _Share | None = None
    memory_efficiency: _Share | None = None
    units: _Count | None = None
    call_seconds: _Time | None = Field(None, alias="call_time")
    product_call_seconds: _Time | None = Field(None, alias="product_call_time")
    kernel_seconds: _Time | None = Field(None, alias="kernel_time")
    asynchronous: bool | None = None


class _Link(_Table):
    bandwidth: _Rate | None = None
    latency: _Time | None = None
    efficiency: _Share | None = None


class _File(_Table):
    preset: str | None = None
    nodes: _Count = 1
    per_node: _Count = 8
    shares_memory: bool = False
    device: _Device | None = None
    within: _Link | None = None
    between: _Link | None = None


def read(document: Document) -> tuple[int, int, Device, Link, Link, bool]:
    """The fields of a `Cluster`."""
    file = document.read(_File)
    try:
        base = None if file.preset is None else preset_named(file.preset)
    except ValueError as error:
        document.refuse(f"preset is {file.preset!r:.80}", str(error).partition("\n")[2])

    def part(name: str, kind: type, table: type[_Table], stand_in: Any = None) -> Any:
        own = getattr(file, name)
        start = getattr(base, name) if base else None if own else stand_in
        fields = (dataclasses.asdict(start) if start else {}) | (own.given() if own else {})
        if kind is Device:
            fields.setdefault("name", "device")
        for field in dataclasses.fields(kind):
            if field.name not in fields and field.default is dataclasses.MISSING:
                key = table.model_fields[field.name].alias or field.name
                document.refuse(
                    f"{name}.{key} is missing", "Give it, or a preset such as h100-80gb."
                )
        return kind(**fields)

    device = part("device", Device, _Device)
    # A link that joins nothing need not be described.
    unused = Link(device.memory_bandwidth)
    within = part("within", Link, _Link, unused if file.per_node == 1 else None)
    between = part("between", Link, _Link, within if file.nodes == 1 else None)
    return file.nodes * file.per_node, file.per_node, device, within, between, file.shares_memory


def text(nodes: int, per_node: int, parts: Preset, shares_memory: bool, suffix: str) -> str:
    top = {"nodes": nodes, "per_node": per_node, "shares_memory": shares_memory}
    kinds: list[type[_Table]] = [_Device, _Link, _Link]
    tables = {
        name: kind.model_construct(**vars(part)).model_dump(by_alias=True)
        for name, kind, part in zip(parts._fields, kinds, parts, strict=True)
    }
    if suffix == ".json":
        return json.dumps(top | tables, indent=2) + "\n"
    if suffix != ".toml":
        return yaml.safe_dump(top | tables, sort_keys=False)

    def lines(table: dict[str, Any]) -> str:
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())

    return lines(top) + "".join(f"\n[{name}]\n{lines(table)}" for name, table in tables.items())
