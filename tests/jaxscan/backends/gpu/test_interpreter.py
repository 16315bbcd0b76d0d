"""Tests that the interpreter accepts synchronised memory accesses, and reports invalid ones."""

import jax
import numpy as np
import pytest

from jaxscan.backends.gpu import interpreter
from jaxscan.backends.gpu.threads import THREADS_PER_BLOCK, Launch, make_output_spec

BLOCK_COUNT = 2
sync_warp = interpreter.InterpretedThreads.sync_warp
sync_block = interpreter.InterpretedThreads.sync_block


def skip_sync(threads):
    pass


def make_exchange_program(xor_mask, sync_before_read, sync_before_write):
    """Returns a program in which thread i outputs i ^ xor_mask, passed through shared memory."""

    def exchange_indices(threads, memory):
        pointer = memory["smem"] + threads.thread_idx
        pointer.store([threads.zero + threads.thread_idx])
        sync_before_read(threads)
        values = (memory["smem"] + (threads.thread_idx ^ xor_mask)).load(1)
        sync_before_write(threads)
        pointer.store(values)
        global_id = threads.block_idx * THREADS_PER_BLOCK + threads.thread_idx
        (memory["out"] + global_id).store(pointer.load(1))

    return exchange_indices


def run_program(program):
    outputs = {"out": make_output_spec((BLOCK_COUNT, THREADS_PER_BLOCK))}
    launch = Launch(program, BLOCK_COUNT, {"in": np.zeros(8)}, outputs, {"smem": THREADS_PER_BLOCK})
    return jax.device_get(interpreter.run_launch(launch)["out"])


@pytest.mark.parametrize(("xor_mask", "sync"), [(1, sync_warp), (64, sync_block)])
def test_run_launch_accepts_synchronised_accesses(xor_mask, sync):
    actual = run_program(make_exchange_program(xor_mask, sync, sync))
    np.testing.assert_array_equal(actual, [np.arange(THREADS_PER_BLOCK) ^ xor_mask] * BLOCK_COUNT)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (make_exchange_program(1, skip_sync, sync_warp), "smem: read-after-write race"),
        (make_exchange_program(64, sync_warp, sync_block), "smem: read-after-write race"),
        (make_exchange_program(1, sync_warp, skip_sync), "smem: write-after-read race"),
        (
            lambda threads, memory: (memory["out"] + threads.thread_idx).store([threads.zero]),
            "out: write-after-write race",
        ),
        (lambda _, memory: memory["smem"].load(1), "smem: read of uninitialised memory"),
        (lambda _, memory: (memory["in"] + 8).load(1), "in: out-of-bounds access"),
        (lambda _, memory: (memory["in"] + 2).load(4), "in: misaligned access"),
        (lambda threads, memory: memory["in"].store([threads.zero]), "in: write to a read-only"),
        (lambda threads, memory: None, "out: some elements are never written"),
    ],
)
def test_run_launch_reports_invalid_access(program, message):
    with pytest.raises(Exception, match=message):
        run_program(program)
