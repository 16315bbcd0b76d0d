"""mamba-ssm's CUDA scan as PyTorch custom ops, which torch.compile traces without a graph break."""

import importlib
from collections.abc import Callable
from typing import Any

from jaxrestore.imaging.padding import ceil_div

_OPERAND_SCHEMA = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor D, Tensor delta_bias"
)
_OPERAND_COUNT = 7
_CHUNK_LENGTH = 2048
"""The extension saves one state for each chunk of this many tokens."""


def _ensure_unit_stride(tensor: Any) -> Any:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def register_scan_op() -> Callable[..., Any]:
    """Registers the ops, and returns a replacement for mamba-ssm's `selective_scan_fn`.

    The replacement raises a ValueError for options that the authors' models do not pass.
    """
    torch = importlib.import_module("torch")
    extension = importlib.import_module("selective_scan_cuda")

    def run_forward(*operands: Any) -> tuple[Any, ...]:
        u, delta, A, B, C, D, delta_bias = operands
        z, delta_softplus = None, True
        return tuple(extension.fwd(u, delta, A, B, C, D, z, delta_bias, delta_softplus))

    def run_backward(*arguments: Any) -> tuple[Any, ...]:
        u, delta, A, B, C, D, delta_bias, dy, states = arguments
        z = out = dz = None
        delta_softplus, recompute_out_z = True, False
        operands = (u, delta, A, B, C, D, z, delta_bias)
        return tuple(extension.bwd(*operands, dy, states, out, dz, delta_softplus, recompute_out_z))

    def allocate_outputs(u: Any, delta: Any, A: Any, *_: Any) -> tuple[Any, Any]:
        batch, channels, length = u.shape
        chunk_count = ceil_div(length, _CHUNK_LENGTH)
        return torch.empty_like(delta), A.new_empty(batch, channels, chunk_count, 2 * A.shape[1])

    def allocate_gradients(*arguments: Any) -> tuple[Any, ...]:
        return tuple(torch.empty_like(operand) for operand in arguments[:_OPERAND_COUNT])

    gradient_schema = ", ".join(["Tensor"] * _OPERAND_COUNT)
    forward_op = torch.library.custom_op(
        "mamba_reference::scan_forward",
        run_forward,
        mutates_args=(),
        schema=f"({_OPERAND_SCHEMA}) -> (Tensor, Tensor)",
    )
    backward_op = torch.library.custom_op(
        "mamba_reference::scan_backward",
        run_backward,
        mutates_args=(),
        schema=f"({_OPERAND_SCHEMA}, Tensor dy, Tensor states) -> ({gradient_schema})",
    )
    forward_op.register_fake(allocate_outputs)
    backward_op.register_fake(allocate_gradients)

    def save_residuals(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
        ctx.save_for_backward(*inputs, output[1])

    def compute_gradients(ctx: Any, dy: Any, _: Any) -> Any:
        *operands, states = ctx.saved_tensors
        return backward_op(*operands, _ensure_unit_stride(dy), states)

    forward_op.register_autograd(compute_gradients, setup_context=save_residuals)

    def run_scan(
        *operands: Any,
        delta_bias: Any,
        delta_softplus: bool,
        z: None = None,
        return_last_state: bool = False,
    ) -> Any:
        if z is not None or return_last_state or not delta_softplus:
            raise ValueError(
                "expected z=None, return_last_state=False and delta_softplus=True, got"
                f" {z=}, {return_last_state=} and {delta_softplus=}"
            )
        return forward_op(*[_ensure_unit_stride(x) for x in (*operands, delta_bias)])[0]

    return run_scan
