"""The shared memory through which the threads of a group exchange windows.

Memory layout: the buffer is a list of slots, and a slot has one window for each chunk of the block,
stored as two halves. There is a slot for each state of B and of C and, in a fused scan, for each
channel of delta and of u. The backward pass overwrites B, C and delta with their gradients.
"""

from jaxscan.backends.gpu.threads import Index, Mask, Pointer
from jaxscan.ops.arguments import round_up
from jaxscan.ops.scan.gpu.thread import ScanThread, Window
from jaxscan.ops.scan.gpu.tiling import WINDOW_LENGTH, Tiling

_HALF_WINDOW = WINDOW_LENGTH // 2  # 16 bytes, the widest access.

# Strides are padded so that the addresses of one access are in different banks.
_BANK_PADDING = 4
_HALF_BANK_COUNT = 16
_PARTIAL_SUMS_STRIDE = 2 * WINDOW_LENGTH + _BANK_PADDING


def _get_slot_stride(tiling: Tiling) -> int:
    return tiling.chunks_per_block * WINDOW_LENGTH + _BANK_PADDING


def _get_reduction_stride(tiling: Tiling) -> int:
    return (tiling.thread_group_size * _PARTIAL_SUMS_STRIDE) | _HALF_BANK_COUNT


def _get_state_slot_count(tiling: Tiling) -> int:
    """Padding lets an unfused scan store without masks. A fused scan would have to project it."""
    d_state = tiling.sizes.d_state
    return d_state if tiling.fused else round_up(d_state, tiling.thread_group_size)


def get_buffer_size(tiling: Tiling) -> int:
    """Returns the element count of the shared memory array "smem_tiles"."""
    channel_slots = tiling.block_channels if tiling.fused else 0
    return 2 * (_get_state_slot_count(tiling) + channel_slots) * _get_slot_stride(tiling)


def get_reduction_size(tiling: Tiling) -> int:
    """Returns the element count of "smem_reduction", which `reduce_gradients` uses."""
    return tiling.chunks_per_block * _get_reduction_stride(tiling)


class SharedTileBuffer:
    """One thread's accesses to the buffer. `name` is "B", "C", "delta" or "u"."""

    def __init__(self, thread: ScanThread) -> None:
        self._thread, self._tiling = thread, thread.tiling
        state_slots = _get_state_slot_count(thread.tiling)
        self.first_slot = {
            "B": 0,
            "C": state_slots,
            "delta": 2 * state_slots,
            "u": thread.tiling.feature_count,
        }

    def _get_half_pointers(self, name: str, index: Index, chunk: Index | None) -> list[Pointer]:
        stride = _get_slot_stride(self._tiling)
        chunk = self._thread.chunk_in_block if chunk is None else chunk
        start = self._thread.memory["smem_tiles"] + chunk * _HALF_WINDOW
        start = start + self.first_slot[name] * stride + index * stride
        return [start, start + self._tiling.chunks_per_block * _HALF_WINDOW]

    def load(
        self, name: str, index: Index, mask: Mask = None, chunk: Index | None = None
    ) -> Window:
        """Loads slot `index` of `name`, for this thread's chunk or for `chunk` of the block."""
        halves = self._get_half_pointers(name, index, chunk)
        return [value for half in halves for value in half.load(_HALF_WINDOW, mask)]

    def store(self, name: str, index: Index, window: Window, mask: Mask = None) -> None:
        """Stores `window` in slot `index` of `name`, for this thread's chunk."""
        first_half, second_half = self._get_half_pointers(name, index, None)
        first_half.store(window[:_HALF_WINDOW], mask)
        second_half.store(window[_HALF_WINDOW:], mask)

    def reduce_gradients(self, n: Index, dB: Window, dC: Window) -> None:
        """Sums `dB` and `dC` over the thread group, into the slots of B and C for state `n`.

        Each thread stores its 16 partial sums, and then reduces an equal part of those 16.
        """
        thread, tiling, threads = self._thread, self._tiling, self._thread.threads
        group_offset = thread.chunk_in_block * _get_reduction_stride(tiling)
        partial_sums = thread.memory["smem_reduction"] + group_offset
        (partial_sums + thread.lane_in_group * _PARTIAL_SUMS_STRIDE).store(dB + dC)
        threads.sync_warp()
        count = 2 * WINDOW_LENGTH // tiling.thread_group_size
        first_index = thread.lane_in_group * count
        partial_sums += first_index
        first_lane, *other_lanes = (
            (partial_sums + lane * _PARTIAL_SUMS_STRIDE).load(count)
            for lane in range(tiling.thread_group_size)
        )
        sums = [sum((lane[i] for lane in other_lanes), first_lane[i]) for i in range(count)]
        is_C, token = threads.divmod(first_index, WINDOW_LENGTH)
        half, token_in_half = threads.divmod(token, _HALF_WINDOW)
        target = self._get_half_pointers("B", is_C * self.first_slot["C"], None)[0]
        target += half * (tiling.chunks_per_block * _HALF_WINDOW) + token_in_half
        (target + n * _get_slot_stride(tiling)).store(sums)
        threads.sync_warp()
