"""Losses. A mean is a rank's sum over the global count, never a mean of means."""

from __future__ import annotations

from meshwright.rules.call import Call
from meshwright.rules.rule import Dimensions, Rule, numbered, rule

NONE, MEAN, SUM = 0, 1, 2  # the values of ATen's `reduction` argument

_ELEMENTWISE = "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy"


@rule(
    _ELEMENTWISE,
    "binary_cross_entropy_with_logits",
    *(f"{name}_backward" for name in _ELEMENTWISE.split()),
)
def elementwise_loss(call: Call) -> Rule:
    labels = numbered(max(operand.ndim for operand in call.inputs))
    return Rule(
        call,
        [labels] * len(call.inputs),
        [labels],
        reduced=labels if call.output.ndim == 0 else [],
        averaged=labels if call["reduction"] == MEAN else [],
    )


@rule("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward")
def negative_log_likelihood(call: Call) -> Rule | None:
    """The mean arrives as a sum and a count: see `decompositions`."""
    forward = call.name.endswith("forward")
    if call["self"].ndim == 1 or (forward and call["reduction"] != NONE):
        return None
    samples = numbered(call["target"].ndim)
    scores = [samples[0], None, *samples[1:]]
    inputs: dict[str, Dimensions] = {"self": scores, "target": samples, "grad_output": samples}
    if not forward:
        return Rule(call, inputs, [scores])
    return Rule(call, inputs, [samples], spare=(1,))
