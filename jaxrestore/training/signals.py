"""Converts SIGINT and SIGTERM to a request to save a checkpoint and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

SIGNAL_EXIT_CODE_BASE = 128
"""By shell convention, a process that a signal stops exits with this plus the signal number."""


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[Callable[[], int]]:
    """Yields a function that returns the number of the signal received, or 0.

    After one signal, SIGINT terminates the process immediately. Outside the main thread, where
    Python cannot install handlers, the function always returns 0.
    """
    received_signal = 0

    def record_signal(signal_number: int, _: FrameType | None) -> None:
        nonlocal received_signal
        received_signal = signal_number
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, record_signal) for number in signal_numbers}
    try:
        yield lambda: received_signal
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
