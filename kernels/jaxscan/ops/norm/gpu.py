"""The GPU kernels of the layer norm, with its gate and residual additions: one launch per pass.

    x_hat = standardize(x + addend)
    y = (x_hat * weight + bias) * SiLU(gate)

Thread layout: a `LaneGroup` holds one row in registers, and loops over several rows.

Memory layout: arrays are row-major, and there is no shared memory. In the backward pass each group
writes its own partial sums of the weight's and the bias's gradients, which XLA adds up.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxscan.backends.gpu import activations, launcher
from jaxscan.backends.gpu.backend import GPU, MIN_KERNEL_ELEMENTS, get_size_limit_reason
from jaxscan.backends.gpu.rows import (
    LANE_COLUMNS,
    LaneGroup,
    Values,
    add_values,
    get_max_group_size,
    multiply_values,
)
from jaxscan.backends.gpu.threads import (
    THREADS_PER_BLOCK,
    Launch,
    Pointers,
    Threads,
    Vector,
    make_output_spec,
)
from jaxscan.backends.op import Kernel, Residuals, make_float32_spec
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.norm.reference import Operands, Pixels, make_result, split_cotangent
from jaxscan.ops.norm.rows import standardize_row

type _Row = dict[str, Values]

_TARGET_BLOCK_COUNT = 1024
_FORWARD_ITERATIONS = 2
_MIN_GRADIENT_ITERATIONS = 8  # A group's partial sums must be small relative to its rows.
_MAX_LANE_CHANNELS = 16


@dataclasses.dataclass(frozen=True)
class _Partition:
    """The assignment of rows to blocks and loop iterations."""

    row_count: int
    channels: int
    is_gradient: bool

    @property
    def block_rows(self) -> int:
        """The number of rows that a block processes in each iteration."""
        return THREADS_PER_BLOCK // get_max_group_size(self.channels)

    @property
    def iteration_count(self) -> int:
        if not self.is_gradient:
            return _FORWARD_ITERATIONS
        iterations_at_target = ceil_div(self.row_count, self.block_rows * _TARGET_BLOCK_COUNT)
        return max(_MIN_GRADIENT_ITERATIONS, iterations_at_target)

    @property
    def block_count(self) -> int:
        return ceil_div(self.row_count, self.block_rows * self.iteration_count)

    @property
    def is_ragged(self) -> bool:
        return self.row_count % (self.block_rows * self.iteration_count) > 0


@dataclasses.dataclass(frozen=True)
class GpuNorm(Kernel[Operands]):
    """The layer norm on a GPU, for rows that fit in the registers of one warp."""

    backend = GPU

    def get_unsupported_reason(self, operands: Operands) -> str | None:
        channels = operands.x.shape[1]
        if channels % LANE_COLUMNS or channels > _MAX_LANE_CHANNELS * get_max_group_size(channels):
            return (
                "x.shape[-1] must be k * 2**n with k in (4, 8, 12, 16) and 0 <= n <= 5, got"
                f" {channels}"
            )
        if operands.addend is not None and operands.x.dtype != jnp.float32:
            return f"x must be float32 if there is an addend, got {operands.x.dtype}"
        return get_size_limit_reason(2 * operands.x.size)

    def is_faster_than_xla(self, operands: Operands) -> bool:
        return operands.x.size >= MIN_KERNEL_ELEMENTS

    def forward(self, operands: Operands, save_residuals: bool) -> tuple[Any, None]:
        results = launcher.run_launch(_make_forward_launch(operands))
        return make_result(
            dataclasses.replace(operands, x=results.get("sum", operands.x)), results["y"]
        ), None

    def backward(self, operands: Operands, residuals: Residuals | None, cotangent: Any) -> Operands:
        results = launcher.run_launch(
            _make_gradient_launch(operands, *split_cotangent(operands, cotangent))
        )
        return dataclasses.replace(
            operands,
            x=results["dx"],
            affine=results["sums"].sum(0),
            gate=results.get("dgate"),
            addend=None if operands.addend is None else results.get("daddend", results["dx"]),
        )

    def make_test_problem(self, operands: Operands) -> tuple[Kernel[Operands], Operands]:
        partition = _Partition(operands.x.shape[0], operands.x.shape[1], is_gradient=True)
        row_count = 3 * partition.block_rows * _MIN_GRADIENT_ITERATIONS
        if partition.is_ragged:
            row_count -= 5
        specs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((row_count, x.shape[1]), x.dtype), operands
        )
        affine = make_float32_spec(2, partition.channels)
        return self, dataclasses.replace(specs, affine=affine, x_is_aligned=False)

    def has_reduced_precision(self, specs: Operands) -> bool:
        return specs.dtype == "bfloat16" or super().has_reduced_precision(specs)


class _Thread:
    def __init__(self, threads: Threads, memory: Pointers, partition: _Partition) -> None:
        self._threads, self._memory, self._partition = threads, memory, partition
        self.group = LaneGroup(threads, get_max_group_size(partition.channels))
        self.weight, self.bias = (
            self.group.load_row(memory["affine"], i, partition.channels) for i in range(2)
        )

    def scan_rows[T](
        self, names: Iterable[str], body: Callable[[_Row, T], tuple[_Row, T]], carry: T
    ) -> T:
        """Loads each row of the arrays `names`, and stores what `body` returns for it.

        `body` sees x + addend as "x". What it returns is stored if the launch has that output.
        """
        partition, memory = self._partition, self._memory

        def process_row(iteration: Vector, carry: T) -> T:
            row_block = self._threads.block_idx * partition.iteration_count + iteration
            row = row_block * partition.block_rows + self.group.index
            mask = row < partition.row_count if partition.is_ragged else None
            loaded = {
                name: self.group.load_row(memory[name], row, partition.channels, mask)
                for name in names
            }
            if "addend" in loaded:
                loaded["x"] = add_values(loaded["x"], loaded["addend"])
            results, carry = body(loaded, carry)
            for name, values in results.items():
                if name in memory:
                    self.group.store_row(memory[name], row, values, mask)
            return carry

        return self._threads.fori_loop(partition.iteration_count, process_row, carry)


def _select_arrays(**arrays: Pixels | None) -> dict[str, Pixels]:
    return {name: x for name, x in arrays.items() if x is not None}


def _make_forward_launch(operands: Operands) -> Launch:
    partition = _Partition(operands.x.shape[0], operands.x.shape[1], is_gradient=False)
    rows = _select_arrays(x=operands.x, gate=operands.gate, addend=operands.addend)
    outputs = {"y": make_output_spec(operands.x.shape, operands.dtype or operands.x.dtype)}
    if operands.addend is not None and operands.has_residual:
        outputs["sum"] = make_output_spec(operands.x.shape)

    def norm_forward(threads: Threads, memory: Pointers) -> None:
        thread = _Thread(threads, memory, partition)

        def process_row(row: _Row, _: None) -> tuple[_Row, None]:
            standardized = standardize_row(thread.group, row["x"], operands.epsilon)
            y = standardized.apply_affine(thread.weight, thread.bias)
            y = activations.apply_gate(threads, y, row["gate"]) if "gate" in row else y
            return {"y": y, "sum": row["x"]}, None

        thread.scan_rows(rows, process_row, None)

    inputs = rows | {"affine": operands.affine}
    aligned = ("x",) if operands.x_is_aligned else ()
    return Launch(norm_forward, partition.block_count, inputs, outputs, {}, aligned)


def _make_gradient_launch(operands: Operands, dresidual: Pixels | None, dy: Pixels) -> Launch:
    partition = _Partition(operands.x.shape[0], operands.x.shape[1], is_gradient=True)
    rows = _select_arrays(
        x=operands.x, gate=operands.gate, addend=operands.addend, dy=dy, dresidual=dresidual
    )
    group_count = partition.block_count * partition.block_rows
    outputs = {
        "dx": make_output_spec(dy.shape, operands.x.dtype),
        "sums": make_output_spec((group_count, 2, partition.channels)),
    }
    if operands.gate is not None:
        outputs["dgate"] = make_output_spec(dy.shape, operands.gate.dtype)
    if operands.addend is not None and operands.addend.dtype == jnp.bfloat16:
        outputs["daddend"] = make_output_spec(dy.shape, jnp.bfloat16)

    def norm_gradient(threads: Threads, memory: Pointers) -> None:
        thread = _Thread(threads, memory, partition)

        def process_row(row: _Row, sums: list[Values]) -> tuple[_Row, list[Values]]:
            standardized = standardize_row(thread.group, row["x"], operands.epsilon)
            dnormed, results = row["dy"], {}
            if "gate" in row:
                normed = standardized.apply_affine(thread.weight, thread.bias)
                _, dnormed, results["dgate"] = activations.backpropagate_gate(
                    threads, normed, row["gate"], dnormed
                )
            dx = standardized.backpropagate(multiply_values(dnormed, thread.weight))
            dx = add_values(dx, row["dresidual"]) if "dresidual" in row else dx
            terms = multiply_values(dnormed, standardized.x_hat), dnormed
            return results | {"dx": dx, "daddend": dx}, list(map(add_values, terms, sums))

        sums = thread.scan_rows(rows, process_row, [[threads.zero] * len(thread.weight)] * 2)
        group_index = threads.block_idx * partition.block_rows + thread.group.index
        for i, values in enumerate(sums):
            thread.group.store_row(memory["sums"], group_index * 2 + i, values)

    inputs = rows | {"affine": operands.affine}
    aligned = ("x", "dx") if operands.x_is_aligned else ()
    return Launch(norm_gradient, partition.block_count, inputs, outputs, {}, aligned)
