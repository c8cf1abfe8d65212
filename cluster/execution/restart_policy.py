"""The restart policy, which restarts a lost actor unless its slot is in a crash loop."""

import logging
from collections import Counter

from simyard.sims.common.errors import RunError

_MAX_FAILURES = 5  # Per slot. A hang counts as two.
_FAILURE_RESET_THRESHOLD = 5  # Completed fragments or updates that reset a slot's failure count
_logger = logging.getLogger(__name__)


class RestartPolicy:
    def __init__(self) -> None:
        self.restart_count = 0
        self._failure_counts: Counter[str] = Counter()

    def reset_failures(self, slot_name: str) -> None:
        del self._failure_counts[slot_name]

    def record_failure(
        self, slot_name: str, reason: str, completed_count: int = 0, is_hung: bool = False
    ) -> None:
        """Count a restart, or raise `RunError` if the slot is in a crash loop.

        `completed_count` is the number of fragments or updates that the lost actor completed.
        """
        if completed_count >= _FAILURE_RESET_THRESHOLD:
            self.reset_failures(slot_name)
        self._failure_counts[slot_name] += 2 if is_hung else 1
        subject = slot_name.capitalize()
        if self._failure_counts[slot_name] >= _MAX_FAILURES:
            raise RunError(
                f"{subject} keeps failing soon after each restart, so the run stops. Look for a "
                f"crash, an infinite loop or an out-of-memory kill. Most recently, it {reason}"
            )
        self.restart_count += 1
        _logger.info("%s %s, and is being restarted.", subject, reason.partition(":")[0])
