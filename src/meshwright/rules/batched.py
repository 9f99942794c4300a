"""Operators that work on each of a batch of matrices, signals or images alone."""

from __future__ import annotations

from meshwright.rules import bodies
from meshwright.rules.call import Call
from meshwright.rules.rule import Rule, except_along, numbered, rule


def _leading(call: Call, count: int) -> Rule | None:
    """The first `count` dimensions are shared by all tensors, and the rest stay whole."""
    tensors, batch = [*call.inputs, *call.outputs], call.inputs[0].shape[: max(count, 0)]
    if any(tensor and tensor.numel and tensor.shape[: len(batch)] != batch for tensor in tensors):
        return None
    dims = [
        [*numbered(len(batch)), *[None] * (tensor.ndim - len(batch))]
        if tensor and tensor.shape[: len(batch)] == batch
        else []
        for tensor in tensors
    ]
    # A result that was not asked for comes back empty.
    spare = [output.index for output in call.outputs if output and not output.numel]
    given = len(call.inputs)
    return Rule(call, dims[:given], dims[given:], spare=spare)


@rule(
    "linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex linalg_lu linalg_qr linalg_matrix_exp",
    "linalg_solve_triangular cholesky_solve _linalg_det _linalg_slogdet _cdist_forward",
)
def matrices(call: Call) -> Rule | None:
    if len({operand.ndim for operand in call.inputs}) > 1:
        return None
    return _leading(call, call.inputs[0].ndim - 2)


@rule("grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward")
def images(call: Call) -> Rule | None:
    return _leading(call, 1)


@rule("multinomial")
def distributions(call: Call) -> Rule | None:
    return _leading(call, call["self"].ndim - 1)


@rule("_fft_c2c _fft_r2c _fft_c2r")
def fourier(call: Call) -> Rule:
    return except_along(call, call["dim"], local=lambda _: call.local().through(bodies.dense))


@rule("bucketize searchsorted")
def sorted_lookup(call: Call) -> Rule | None:
    table = call.get("boundaries") or call["sorted_sequence"]
    labels = numbered(call.output.ndim)
    return Rule(call, {"self": labels}, [labels]) if table.ndim == 1 else None
