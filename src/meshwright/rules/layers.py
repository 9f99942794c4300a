"""Normalisation, pooling, padding and resampling."""

from __future__ import annotations

import re

from meshwright.rules import bodies
from meshwright.rules.call import Call, Local
from meshwright.rules.rule import Block, Dimension, Rule, except_along, numbered, rule, shaped


@rule("native_layer_norm native_layer_norm_backward")
def layer_norm(call: Call) -> Rule:
    features = len(call["normalized_shape"])
    labels = numbered(call["input"].ndim - features)
    rows = [*labels, *[None] * features]
    inputs = dict.fromkeys(["input", "grad_out", "mean", "rstd"], rows)
    if call.name == "native_layer_norm":
        return Rule(call, inputs, [rows] * 3)
    return Rule(
        call, inputs, [rows], reduced=labels, local=lambda _: call.local().through(bodies.dense)
    )


@rule("native_batch_norm native_batch_norm_backward")
def batch_norm(call: Call) -> Rule | None:
    """With given statistics. In training they are computed first: see `decompositions`."""
    if call.get("training") or call.get("train"):
        return None
    others = numbered(call["input"].ndim - 1)
    image = [others[0], "c", *others[1:]]
    inputs = [
        image if operand.ndim > 1 else ["c"] if operand.numel else [] for operand in call.inputs
    ]
    if call.name == "native_batch_norm":
        saved = ["c"] if call.outputs[1] and call.outputs[1].numel else []
        return Rule(call, inputs, [image, saved, saved], spare=(1, 2))
    return Rule(call, inputs, [image, "c", "c"], reduced=others)


@rule("native_group_norm native_group_norm_backward")
def group_norm(call: Call) -> Rule:
    width = call["C"] // call["group"]
    channels: list[Dimension] = [("g", width)]
    image = ["n", *channels, *[None] * (call["input"].ndim - 2)]
    inputs = {"input": image, "grad_out": image, "weight": channels, "bias": channels}
    forward = call.name == "native_group_norm"

    def local(block: Block) -> Local:
        groups = block.size("g")
        return call.local(N=block.size("n"), C=groups * width, group=groups).through(bodies.dense)

    return Rule(
        call,
        {**inputs, "mean": "n g", "rstd": "n g"},
        [image, "n g", "n g"] if forward else [image, channels, channels],
        reduced="" if forward else "n",
        sizes={"g": call["group"]},
        local=local,
    )


_SPATIAL = [
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d",
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d",
    "reflection_pad1d reflection_pad2d reflection_pad3d",
    "replication_pad1d replication_pad2d replication_pad3d",
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d",
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
]


@rule(*_SPATIAL, *(f"{name}_backward" for names in _SPATIAL for name in names.split()))
def spatial(call: Call) -> Rule:
    """Samples and channels are independent. The name says how many dimensions follow them."""
    (digit,) = re.findall(r"(\d)d", call.name)
    local = shaped(call, "input_size") if call.get("input_size") else None
    return except_along(call, range(-int(digit), 0), local=local)
