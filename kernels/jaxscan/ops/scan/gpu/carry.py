"""The second launch of each pass: a scan over the chunks, which gives each chunk's start state.

    start_state[c + 1] = exp(dt_sum[c] A) start_state[c] + end_state[c]

Thread layout: a sequence is one state of four channels of one sample. Its chunks are divided into
segments, with one thread each. A thread composes the maps of its segment, a Hillis-Steele scan in
shared memory combines the segments, and the thread then applies its maps to the resulting state.

Memory layout: the states have `Tiling.get_chunk_state_shape`, and the initial and last states are
(batch, d_state, total_channels). Consecutive threads access consecutive channels.
"""

from jaxtyping import Array, Float

from jaxscan.backends.gpu.rows import add_values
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
from jaxscan.ops.arguments import ceil_div
from jaxscan.ops.scan.gpu.program import TiledScan
from jaxscan.ops.scan.gpu.weight_table import get_row_stride, get_table_size

type AffineMap = tuple[list[Vector], list[Vector]]
"""(dt_sum, offset), for the map h -> exp(dt_sum A) h + offset."""
type LoadedChunks = tuple[Vector, list[tuple[AffineMap, Mask]]]
"""The index of an iteration's first chunk, and the map and mask of each of its chunks."""

_THREAD_CHANNELS = 4
_MAX_UNROLL = 8  # The number of chunks whose loads are in flight together.
_TARGET_THREAD_COUNT = 2**15
_MAX_SEGMENTS = 64  # This leaves two threads of a block to share each 32-byte sector.


def make_carry_launch(
    scan: TiledScan,
    end_states: Float[Array, "chunks rows channels"],
    initial_state: Float[Array, "b n channels"] | None,
    reverse: bool,
) -> Launch:
    """Returns a launch with the output "start_states", and "last_state" given an `initial_state`.

    `end_states` is the output of the summary launch. If `reverse`, the last chunk comes first.
    """
    tiling = scan.tiling
    d_state, channels = tiling.sizes.d_state, tiling.total_channels
    chunk_count = tiling.chunks_per_sample
    sequence_count = tiling.sizes.batch * d_state * channels // _THREAD_CHANNELS
    limits = _MAX_SEGMENTS, _TARGET_THREAD_COUNT // sequence_count, chunk_count // _MAX_UNROLL
    log2_segment_count = max(1, min(limits)).bit_length() - 1
    segment_count = 2**log2_segment_count
    unroll = min(_MAX_UNROLL, ceil_div(chunk_count, segment_count))
    trip_count = ceil_div(chunk_count, segment_count * unroll)
    has_partial_iteration = chunk_count % (segment_count * unroll)
    block_sequences = THREADS_PER_BLOCK // segment_count
    direction = -1 if reverse else 1

    def selective_scan_carry(threads: Threads, memory: Pointers) -> None:
        segment, sequence = threads.divmod(threads.thread_idx, block_sequences)
        sequence += threads.block_idx * block_sequences
        in_bounds = sequence < sequence_count if sequence_count % block_sequences else None
        state_row, channel = threads.divmod(sequence * _THREAD_CHANNELS, channels)
        sample, n = threads.divmod(state_row, d_state)
        table_index, channel_in_block = threads.divmod(channel, tiling.block_channels)
        row_offset = table_index * get_table_size(tiling) + n * get_row_stride(tiling)
        A_base2 = (memory["tables"] + (row_offset + channel_in_block)).load(_THREAD_CHANNELS)

        def apply_map(affine_map: AffineMap, h: list[Vector]) -> list[Vector]:
            return [
                threads.math.exp2(dt_sum * A) * state + offset
                for dt_sum, offset, A, state in zip(*affine_map, A_base2, h, strict=True)
            ]

        def compose_maps(first: AffineMap, second: AffineMap) -> AffineMap:
            return add_values(first[0], second[0]), apply_map(second, first[1])

        def load_chunks(iteration: Vector) -> LoadedChunks:
            """Chunks past the end load as zeros, which is the identity map."""
            position = (segment * trip_count + iteration) * unroll
            chunk = sample * chunk_count + (chunk_count - 1 - position if reverse else position)
            chunk_stride = (d_state + 1) * channels
            start = memory["end_states"] + (chunk * chunk_stride + channel)
            rows = start + d_state * channels, start + n * channels
            maps = []
            for i in range(unroll):
                chunk_mask = position < chunk_count - i if has_partial_iteration else None
                mask = and_masks(in_bounds, chunk_mask)
                distance = direction * i * chunk_stride
                dt_sum, offset = ((row + distance).load(_THREAD_CHANNELS, mask) for row in rows)
                maps.append(((dt_sum, offset), mask))
            return chunk, maps

        # A segment of one iteration stays in registers between the two loops.
        preloaded = load_chunks(0) if trip_count == 1 else None

        def compose_chunks(iteration: Vector, prefix: AffineMap) -> AffineMap:
            _, maps = preloaded or load_chunks(iteration)
            for affine_map, _ in maps:
                prefix = compose_maps(prefix, affine_map)
            return prefix

        def shift_segments(affine_map: AffineMap, distance: int) -> AffineMap:
            """Returns the map from `distance` segments earlier, or else the identity map."""
            start = memory["smem_maps"] + threads.thread_idx * _THREAD_CHANNELS
            rows = start, start + THREADS_PER_BLOCK * _THREAD_CHANNELS
            threads.sync_block()
            for row, values in zip(rows, affine_map, strict=True):
                row.store(values)
            threads.sync_block()
            shift = -distance * block_sequences * _THREAD_CHANNELS
            mask = segment >= distance
            dt_sum, offset = ((row + shift).load(_THREAD_CHANNELS, mask) for row in rows)
            return dt_sum, offset

        def store_start_states(iteration: Vector, h: list[Vector]) -> list[Vector]:
            chunk, maps = preloaded or load_chunks(iteration)
            start = memory["start_states"] + ((chunk * d_state + n) * channels + channel)
            for i, (affine_map, mask) in enumerate(maps):
                (start + direction * i * d_state * channels).store(h, mask)
                h = apply_map(affine_map, h)
            return h

        h = zeros = [threads.zero] * _THREAD_CHANNELS
        if initial_state is not None:
            pointer = memory["initial_state"] + sequence * _THREAD_CHANNELS
            h = pointer.load(_THREAD_CHANNELS, in_bounds)
        if segment_count > 1:
            prefix = threads.fori_loop(trip_count, compose_chunks, (zeros, zeros))
            for stage in range(log2_segment_count):
                prefix = compose_maps(shift_segments(prefix, 2**stage), prefix)
            exclusive_prefix = shift_segments(prefix, 1)
            h = exclusive_prefix[1] if initial_state is None else apply_map(exclusive_prefix, h)
        h = threads.fori_loop(trip_count, store_start_states, h)
        if initial_state is not None:
            is_last_segment = segment >= segment_count - 1 if segment_count > 1 else None
            pointer = memory["last_state"] + sequence * _THREAD_CHANNELS
            pointer.store(h, and_masks(in_bounds, is_last_segment))

    inputs = {"end_states": end_states, "tables": scan.inputs["tables"]}
    outputs = {"start_states": make_output_spec(tiling.get_chunk_state_shape())}
    if initial_state is not None:
        inputs["initial_state"] = initial_state
        outputs["last_state"] = make_output_spec(initial_state.shape)
    smem_sizes = {"smem_maps": 2 * THREADS_PER_BLOCK * _THREAD_CHANNELS}
    block_count = ceil_div(sequence_count, block_sequences)
    return Launch(selective_scan_carry, block_count, inputs, outputs, smem_sizes)
