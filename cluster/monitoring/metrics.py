"""Publishing a run's metrics through Ray. Prometheus sees them with the prefix `ray_simyard_`."""

import logging
import string
import time
from functools import cached_property
from typing import Any
from urllib.parse import quote

from ray.util.metrics import Gauge

from simyard.controllers.learning.rollout.diagnostics import PHASES
from simyard.controllers.learning.rollout.episode_statistics import Metrics
from simyard.sims.common.redaction import redact_text

_GAUGE_DESCRIPTIONS = {
    "steps": "Total environment steps",
    "progress": "Fraction of the budget used",
    "steps_per_second": "Environment steps per second",
    "return": "Mean return of the last 100 training episodes",
    "success": "Success rate of the last 100 training episodes",
    "lag": "Updates between the behavior policy and the learner's policy",
    "restarts": "Total actor restarts",
    "workers": "Active rollout workers",
}
_PUBLISH_INTERVAL_SECONDS = 0.5
_ROLES = ("sim", "learner", "driver")
_MAX_LABEL_LENGTH = 255  # OpenCensus's limit, in Ray's metrics agent
_logger = logging.getLogger(__name__)


def encode_label(text: str) -> str:
    """Percent-encode non-ASCII text, which Ray rejects, and truncate a long label on the left."""
    label = quote(redact_text(text), string.punctuation + " ", errors="backslashreplace")
    return label[-_MAX_LABEL_LENGTH:]


class MetricsPublisher:
    """A failure is logged once and disables publishing, but never stops the run."""

    def __init__(self, run_name: str, task_name: str) -> None:
        self._labels = {"run": encode_label(run_name), "task": encode_label(task_name)}
        self._latest_metrics: Metrics = {}
        self._last_publish_time = 0.0
        self._has_failed = False

    @cached_property
    def _gauges(self) -> dict[str, tuple[Any, dict[str, str]]]:
        def create_gauge(name: str, description: str, *extra_tag_keys: str) -> Any:
            gauge = Gauge(f"simyard_{name}", description, ("run", "task", *extra_tag_keys))
            return gauge.set_default_tags(self._labels)

        seconds_gauge = create_gauge(
            "update_seconds", "Seconds of an update spent in each phase", "phase"
        )
        memory_gauge = create_gauge(
            "memory_mb", "Resident memory of one process in each role", "role"
        )
        return {
            **{
                name: (create_gauge(name, description), {})
                for name, description in _GAUGE_DESCRIPTIONS.items()
            },
            **{f"{phase}_seconds": (seconds_gauge, {"phase": phase}) for phase in PHASES},
            **{f"{role}_memory_mb": (memory_gauge, {"role": role}) for role in _ROLES},
        }

    def publish_metrics(self, metrics: Metrics) -> None:
        """Call this often, even with empty `metrics`: Ray drops a value that is not refreshed."""
        self._latest_metrics |= metrics
        if (
            self._has_failed
            or time.monotonic() - self._last_publish_time < _PUBLISH_INTERVAL_SECONDS
        ):
            return
        self._last_publish_time = time.monotonic()
        try:
            for name, (gauge, tags) in self._gauges.items():
                if name in self._latest_metrics:
                    gauge.set(float(self._latest_metrics[name]), tags)
        except Exception as error:
            self._has_failed = True
            _logger.warning("The run continues without Prometheus metrics: %r", error)
