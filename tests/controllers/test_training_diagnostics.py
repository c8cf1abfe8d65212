"""Phase timings and bottleneck detection."""

import pytest

from simyard.controllers.learning.rollout.diagnostics import PHASES, PhaseTimings


def make_metrics(updates, *seconds):
    names = (f"{name}_seconds" for name in (*PHASES, "slowest"))
    return {"updates": updates, **dict(zip(names, seconds, strict=True))}


@pytest.mark.parametrize(
    ("seconds", "asynchronous", "expected"),
    [
        ((90, 5, 1, 10, 86, 99), False, "simulate"),
        ((5, 90, 1, 10, 86, 99), False, "act"),
        ((2, 1, 20, 5, 18, 3), False, "transfer"),
        ((5, 2, 1, 30, 1, 8), False, "learn"),
        ((14, 5, 12, 30, 13, 20), False, "learn"),
        ((20, 2, 1, 10, 80, 90), False, "straggler"),
        ((20, 2, 1, 5, 10, 90), True, "simulate"),
    ],
)
def test_bottleneck_detection(seconds, asynchronous, expected):
    timings = PhaseTimings(0)
    timings.add_metrics(make_metrics(1, *seconds))
    assert timings.find_bottleneck(True, asynchronous)[0] == expected


def test_timings_are_weighted_by_updates_since_resume():
    timings = PhaseTimings(100)
    timings.add_metrics(make_metrics(101, 10, 0, 0, 0, 0, 0))
    timings.add_metrics(make_metrics(104, 2, 0, 0, 0, 0, 0))
    assert timings.get_mean_seconds()["simulate"] == (10 + 3 * 2) / 4
