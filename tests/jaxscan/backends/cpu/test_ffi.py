"""Tests of the FFI handlers' lifetime."""

from tests.jaxscan.programs import run_program


def test_process_exits_while_kernel_call_is_queued():
    process = run_program("exit_with_queued_scan", timeout=120)
    assert process.returncode == 0, process.stderr
