"""A watchdog that terminates an actor hung in a task of unknown duration, so it can restart."""

import faulthandler
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from simyard.cluster.execution.timeout_policy import TimeoutPolicy
from simyard.sims.vector.env_batch import get_process_step_count

_POLL_INTERVAL_SECONDS = 0.25


@contextmanager
def run_watchdog(base_timeout_seconds: float) -> Iterator[None]:
    """Dump a traceback and exit this process if no environment steps within the timeout."""
    stop_event = threading.Event()
    timeout_policy = TimeoutPolicy(base_timeout_seconds)

    def reset_timer() -> None:
        timeout_seconds = timeout_policy.get_timeout_seconds(is_starting=True)
        # This timer is in C, so it fires even while a simulator holds the GIL.
        faulthandler.dump_traceback_later(timeout_seconds, file=2, exit=True)

    def monitor_steps() -> None:
        step_count = get_process_step_count()
        last_step_time = 0.0
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            if step_count != get_process_step_count():
                step_count = get_process_step_count()
                now = timeout_policy.clock()
                timeout_policy.record_duration(now - (last_step_time or now))
                last_step_time = now
                reset_timer()

    reset_timer()
    monitor_thread = threading.Thread(target=monitor_steps, daemon=True)
    monitor_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        monitor_thread.join()
        faulthandler.cancel_dump_traceback_later()
