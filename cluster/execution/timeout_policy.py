"""The timeout policy, which decides how long any work may take before it counts as hung."""

import time
from collections.abc import Callable

_UNTIMED_FACTOR = 20
_STARTUP_FACTOR = 4
_DURATION_FACTOR = 10


class TimeoutPolicy:
    """The timeout for one kind of work, scaled by the longest duration recorded for it.

    `base_seconds` is `cluster.patience`. `expected_seconds` is the initial duration per unit of
    work, or None if that is unknown until `record_duration` is called.
    """

    def __init__(
        self,
        base_seconds: float,
        expected_seconds: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.clock = clock
        self._base_seconds = base_seconds
        self._max_seconds_per_unit = expected_seconds

    def record_duration(self, seconds: float, unit_count: int = 1) -> None:
        self._max_seconds_per_unit = max(self._max_seconds_per_unit or 0, seconds / unit_count)

    def get_timeout_seconds(self, unit_count: int = 1, is_starting: bool = False) -> float:
        """`is_starting` allows for work that may include imports or compilation."""
        if self._max_seconds_per_unit is None:
            return _UNTIMED_FACTOR * self._base_seconds
        margin_seconds = self._base_seconds * (_STARTUP_FACTOR if is_starting else 1)
        return margin_seconds + _DURATION_FACTOR * self._max_seconds_per_unit * unit_count

    def is_overdue(self, start_time: float, unit_count: int = 1, is_starting: bool = False) -> bool:
        """Return whether work that began at `start_time`, by `clock`, has timed out."""
        return self.clock() - start_time > self.get_timeout_seconds(unit_count, is_starting)
