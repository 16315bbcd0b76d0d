"""The vector width and the array shapes that follow from it. This module does not import numba."""

LANES = 16
"""The number of float32 values in a SIMD vector."""

_ELEMENTS_PER_SHARD_PAIR = 2**19
_MAX_SHARD_PAIRS = 32


def get_channel_count_reason(channels: int) -> str | None:
    """Returns why a kernel that loads whole vectors does not support `channels`, or None."""
    if channels % LANES:
        return f"the channel count must be a multiple of {LANES}, got {channels}"
    return None


def get_partial_sums_shape(element_count: int, *sum_shape: int) -> tuple[int, ...]:
    """Returns (shards, *sum_shape), for `pool.parallel_sum` over `element_count` input values."""
    shard_pairs = min(1 + element_count // _ELEMENTS_PER_SHARD_PAIR, _MAX_SHARD_PAIRS)
    return (2 * shard_pairs, *sum_shape)
