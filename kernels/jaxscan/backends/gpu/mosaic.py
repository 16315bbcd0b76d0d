"""Launches a thread program as a Pallas Mosaic GPU kernel.

Pallas provides the launch, the buffers and the shared memory. It has no per-thread addressing, so
the kernel's body is inline PTX, which also lowers an order of magnitude faster than a jaxpr.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from jaxscan.backends.gpu import ptx
from jaxscan.backends.gpu.threads import Launch


def _get_ref_type(is_read_only: bool) -> plgpu.RefType:
    if is_read_only and hasattr(plgpu.RefType, "write"):  # JAX 0.11 has no such field.
        return plgpu.RefType(write=False)
    return plgpu.RefType()


@dataclasses.dataclass(frozen=True)
class _KernelSpec:
    name: str
    source: str
    block_count: int
    smem_size: int
    output_specs: tuple[jax.ShapeDtypeStruct, ...]
    overwritten_index: int | None
    """The index of the input whose buffer the only output reuses."""


def _call_pallas(spec: _KernelSpec, inputs: Sequence[Any]) -> Any:
    def emit_body(_: Any, *refs: Any) -> None:
        buffers = list(refs)
        if spec.overwritten_index is not None:
            buffers.insert(len(inputs), refs[spec.overwritten_index])
        # Global addresses are 64-bit ("l") operands, and the shared address is 32-bit ("r").
        constraints = ["l"] * (len(inputs) + len(spec.output_specs))
        if spec.smem_size:
            constraints.append("r")
        addresses = [
            llvm.ptrtoint(
                ir.IntegerType.get_signless(64 if constraint == "l" else 32), utils.memref_ptr(ref)
            )
            for ref, constraint in zip(buffers, constraints, strict=True)
        ]
        llvm.inline_asm(None, addresses, spec.source, ",".join(constraints), has_side_effects=True)

    def kernel(*refs: Any) -> None:
        read_only = set(range(len(inputs))) - {spec.overwritten_index}
        ref_types = tuple(_get_ref_type(i in read_only) for i in range(len(refs)))
        plgpu.inline_mgpu(arg_types=ref_types)(emit_body)(*refs)

    return plgpu.kernel(
        kernel,
        out_type=list(spec.output_specs) if spec.overwritten_index is None else [],
        scratch_types=[plgpu.SMEM((spec.smem_size,), jnp.float32)] if spec.smem_size else [],
        grid=(spec.block_count,),
        grid_names=("block",),
        kernel_name=spec.name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,  # Thread programs contain their own barriers.
        ),
    )(*inputs)


# Under jit, equal launches in one program are lowered once.
@functools.partial(jax.jit, static_argnums=0)
def _call_kernel(spec: _KernelSpec, *inputs: Array) -> list[Array]:
    if (index := spec.overwritten_index) is None:
        return list(_call_pallas(spec, inputs))

    def update_in_place(ref: Any) -> None:
        _call_pallas(spec, [*inputs[:index], ref, *inputs[index + 1 :]])

    return [pl.run_state(update_in_place)(inputs[index])]


def run_launch(launch: Launch) -> dict[str, Array]:
    """Runs `launch` on the GPU, and returns its outputs by name."""

    def ensure_aligned(name: str, x: Array) -> Array:
        """Keeps x in its own buffer, because Mosaic requires 256-byte alignment.

        XLA would pass a contiguous slice as a pointer into its parent array, and likewise an output
        that is written into a larger array.
        """
        # Use one barrier per array, because XLA fuses slices through a barrier on a tuple.
        return x if name in launch.aligned else jax.lax.optimization_barrier(x)

    spec = _KernelSpec(
        launch.program.__name__,
        ptx.translate_launch(launch),
        launch.block_count,
        sum(launch.smem_sizes.values()),
        tuple(jax.ShapeDtypeStruct((x.size,), x.dtype) for x in launch.outputs.values()),
        [*launch.inputs].index(launch.overwritten_input) if launch.overwritten_input else None,
    )
    inputs = (ensure_aligned(name, x.ravel()) for name, x in launch.inputs.items())
    return {
        name: ensure_aligned(name, x).reshape(launch.outputs[name].shape)
        for name, x in zip(launch.outputs, _call_kernel(spec, *inputs), strict=True)
    }
