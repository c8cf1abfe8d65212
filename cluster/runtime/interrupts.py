"""Deferring SIGINT and SIGTERM to a safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPT_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def defer_interrupts(interrupt_on_repeat: bool = False) -> Iterator[threading.Event]:
    """Yield an event that a signal sets, and raise the interrupt only when the block exits.

    With `interrupt_on_repeat`, a second signal interrupts immediately.
    """
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return
    previous_handlers = [signal.getsignal(signal_number) for signal_number in INTERRUPT_SIGNALS]

    def raise_interrupt() -> None:
        handler = previous_handlers[0]
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)

    def handle_signal(*_: object) -> None:
        if interrupt_on_repeat and event.is_set():
            raise_interrupt()
        event.set()

    for signal_number in INTERRUPT_SIGNALS:
        signal.signal(signal_number, handle_signal)
    try:
        yield event
    finally:
        for signal_number, handler in zip(INTERRUPT_SIGNALS, previous_handlers, strict=True):
            signal.signal(signal_number, handler)
        if event.is_set():
            raise_interrupt()
