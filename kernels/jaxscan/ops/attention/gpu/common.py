"""The row loop and the weight folding that the kernels for narrow and wide heads share.

Thread layout: a `LaneGroup` owns a row, and a token's heads are consecutive groups. A block loops
over tokens of one sample.

Memory layout: y is (batch, length, heads, channels), and there is no shared memory. Each group
writes its own partial sums, which XLA adds up.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from einops import reduce
from jaxtyping import Array, Float

from jaxscan.backends.gpu import backend as gpu_backend
from jaxscan.backends.gpu import launcher
from jaxscan.backends.gpu.rows import LaneGroup, Values, add_values
from jaxscan.backends.gpu.threads import (
    THREADS_PER_BLOCK,
    Launch,
    Mask,
    Pointers,
    Threads,
    Vector,
    and_masks,
    make_output_spec,
)
from jaxscan.backends.op import Kernel
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.attention.reference import (
    EPSILON,
    AttentionParameters,
    Operands,
    compute_global_attention,
)
from jaxscan.ops.norm.rows import StandardizedRow, standardize_row

_TARGET_BLOCK_COUNT = 1056  # Eight for each multiprocessor of an H100.
_MIN_GROUP_ROWS = 8  # A group's partial sums must be small relative to its rows.
_COLUMNS_IN_FLIGHT = 16  # The number of values of y that a lane loads before it uses any.


class Weights(NamedTuple):
    """The parameters, with the norm's weight and bias folded in."""

    local_weight: Float[Array, "hidden channels"]
    local_bias: Float[Array, " hidden"]
    spatial_weight: Float[Array, " hidden"]
    channel: Float[Array, "batch heads channels"]
    shared_logit: Float[Array, "batch heads"]


def fold_weights(
    parameters: AttentionParameters, mean: Float[Array, "batch heads channels"]
) -> Weights:
    """Folds `parameters` into `Weights`, given the `mean` of x_hat over each sequence."""
    norm, local = parameters.norm, parameters.local_reduce
    assert norm.bias is not None
    return Weights(
        local.weight * norm.weight,
        (local.weight * norm.bias).sum(1) + local.bias,
        parameters.spatial_select.weight[0, : len(local.bias)],
        *compute_global_attention(parameters, mean * norm.weight + norm.bias),
    )


@dataclasses.dataclass(frozen=True)
class Partition:
    """The assignment of rows to blocks, lane groups and loop iterations."""

    batch: int
    length: int
    heads: int
    channels: int
    group_size: int

    @property
    def rows_in_flight(self) -> int:
        """The number of rows that a group loads in each iteration."""
        return min(2, ceil_div(_COLUMNS_IN_FLIGHT * self.group_size, self.channels))

    @property
    def token_stride(self) -> int:
        """The number of tokens that a block's groups hold at one time."""
        return THREADS_PER_BLOCK // (self.group_size * self.heads)

    @property
    def iteration_count(self) -> int:
        sample_blocks = ceil_div(_TARGET_BLOCK_COUNT, self.batch)
        group_rows = max(_MIN_GROUP_ROWS, ceil_div(self.length, sample_blocks * self.token_stride))
        return ceil_div(group_rows, self.rows_in_flight)

    @property
    def block_tokens(self) -> int:
        return self.iteration_count * self.rows_in_flight * self.token_stride

    @property
    def sample_blocks(self) -> int:
        return ceil_div(self.length, self.block_tokens)


class Row(NamedTuple):
    """One lane's part of the row of one token and head."""

    token: Vector
    """The token's index among the tokens of all samples."""
    row_index: Vector
    mask: Mask
    y: Values
    dresult: Values
    """Empty in the forward pass."""
    standardized: StandardizedRow


class AttentionThread:
    """One thread's position in a `Partition`, and its accesses to the launch's arrays."""

    def __init__(self, threads: Threads, memory: Pointers, partition: Partition) -> None:
        self.threads, self.memory, self.partition = threads, memory, partition
        self.group = LaneGroup(threads, partition.group_size)
        self._sample, sample_block = threads.divmod(threads.block_idx, partition.sample_blocks)
        token, self.head = threads.divmod(self.group.index, partition.heads)
        self._first_token = sample_block * partition.block_tokens + token
        self.sequence = self._sample * partition.heads + self.head

    def make_zeros(self) -> Values:
        """Returns this lane's part of a row of zeros."""
        return [self.threads.zero] * (self.partition.channels // self.group.size)

    def load_row(self, name: str, index: Vector, mask: Mask = None) -> Values:
        """Loads this lane's part of row `index` of the array `name`."""
        return self.group.load_row(self.memory[name], index, self.partition.channels, mask)

    def load_scalar(self, name: str, row: Row) -> Vector:
        """Loads the value for `row` from the per-row array `name`."""
        return (self.memory[name] + row.row_index).load(1, row.mask)[0]

    def store_scalar(self, name: str, row: Row, value: Vector) -> None:
        """Stores `value` for `row` in the per-row array `name`, from the group's first lane."""
        is_first_lane = self.threads.divmod(self.threads.thread_idx, self.group.size)[1] < 1
        (self.memory[name] + row.row_index).store([value], and_masks(is_first_lane, row.mask))

    def scan_rows[T](self, body: Callable[[Row, T], T], carry: T) -> T:
        """Calls `body` on each of this group's rows. Rows past the end are zeros."""
        partition = self.partition

        def load_token(position: Vector) -> tuple[Vector, Vector, Mask, Values, Values]:
            is_ragged = partition.length % partition.block_tokens
            mask = position < partition.length if is_ragged else None
            token = self._sample * partition.length + position
            index = token * partition.heads + self.head
            dresult = self.load_row("dresult", token, mask) if "dresult" in self.memory else []
            return token, index, mask, self.load_row("y", index, mask), dresult

        def process_rows(iteration: Vector, carry: T) -> T:
            steps = (
                iteration * partition.rows_in_flight + i for i in range(partition.rows_in_flight)
            )
            for loaded in [
                load_token(self._first_token + i * partition.token_stride) for i in steps
            ]:
                carry = body(Row(*loaded, standardize_row(self.group, loaded[3], EPSILON)), carry)
            return carry

        return self.threads.fori_loop(partition.iteration_count, process_rows, carry)

    def store_sums(self, values: Values) -> None:
        """Stores `values` as this group's row of the output "sums"."""
        index = self.threads.block_idx * (THREADS_PER_BLOCK // self.group.size) + self.group.index
        self.group.store_row(self.memory["sums"], index, values)


def run_row_kernel(
    body: Callable[[AttentionThread], None],
    partition: Partition,
    inputs: dict[str, Array],
    sum_width: int = 0,
    **outputs: jax.ShapeDtypeStruct,
) -> dict[str, Array]:
    """Launches `body` on `inputs` under `partition`, and returns the arrays of `outputs` by name.

    With a `sum_width`, the result also has "sums": the total of what `store_sums` stored, of shape
    (batch, heads, sum_width). The kernel is named after `body`.
    """

    def program(threads: Threads, memory: Pointers) -> None:
        body(AttentionThread(threads, memory, partition))

    program.__name__ = f"head_attention_{body.__name__.lstrip('_')}"
    if sum_width:
        group_count = partition.sample_blocks * THREADS_PER_BLOCK // partition.group_size
        outputs["sums"] = make_output_spec((partition.batch, group_count, sum_width))
    block_count = partition.batch * partition.sample_blocks
    results = launcher.run_launch(Launch(program, block_count, inputs, outputs, {}))
    if sum_width:
        pattern = "b (groups h) width -> b h width"
        results["sums"] = reduce(results["sums"], pattern, "sum", h=partition.heads)
    return results


def _pool(thread: AttentionThread) -> None:
    def process_row(row: Row, sums: Values) -> Values:
        if "rstd" in thread.memory:
            thread.store_scalar("rstd", row, row.standardized.rstd)
        return add_values(row.standardized.x_hat, sums)

    thread.store_sums(thread.scan_rows(process_row, thread.make_zeros()))


def compute_statistics(partition: Partition, y: Array, **outputs: Any) -> dict[str, Array]:
    """Returns each sequence's "mean" of x_hat, and each row's "rstd" if that is in `outputs`."""
    results = run_row_kernel(_pool, partition, {"y": y}, partition.channels, **outputs)
    return results | {"mean": results["sums"] / partition.length}


class GpuAttention(Kernel[Operands]):
    """The base class of the attention kernels."""

    backend = gpu_backend.GPU

    def get_group_size(self, operands: Operands) -> int:
        """Returns the number of lanes that hold one row of `operands.y`."""
        raise NotImplementedError

    def get_partition(self, operands: Operands) -> Partition:
        """Returns the partition of `operands.y`."""
        batch, length, heads, channels = operands.y.shape
        return Partition(batch, length, heads, channels, self.get_group_size(operands))

    def is_faster_than_xla(self, operands: Operands) -> bool:
        return gpu_backend.should_fuse_layers(operands.y.size)

    def make_test_problem(self, operands: Operands) -> tuple[Kernel[Operands], Operands]:
        partition = self.get_partition(operands)
        is_ragged = partition.length % partition.block_tokens > 0
        length = 8 * _MIN_GROUP_ROWS * partition.token_stride
        if is_ragged:
            length -= 3
        specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        return self, specs._replace(y=specs.y.update(shape=(2, length, *operands.y.shape[2:])))
