"""Means with 95% confidence intervals."""

import math
from typing import TypedDict

import numpy as np
from scipy.special import ndtri, stdtrit

from simyard.sims.common.arrays import Array


class Estimate(TypedDict):
    mean: float
    low: float | None
    high: float | None


def compute_t_interval(values: Array) -> Estimate:
    """Return the mean with Student's t interval. The bounds are None for a single value."""
    count = len(values)
    mean = float(np.mean(values))
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    half_width = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(count))
    return {"mean": mean, "low": mean - half_width, "high": mean + half_width}


def compute_wilson_interval(values: Array) -> Estimate:
    """Return a proportion with Wilson's score interval, which is also valid at 0 and 1."""
    count = len(values)
    mean = float(np.mean(values))
    z = float(ndtri(0.975))
    correction = z * z / count
    center = (mean + correction / 2) / (1 + correction)
    half_width = z * math.sqrt((mean * (1 - mean) + correction / 4) / count) / (1 + correction)
    low = min(max(center - half_width, 0.0), mean)
    high = max(min(center + half_width, 1.0), mean)
    return {"mean": mean, "low": low, "high": high}


def compute_paired_proportion_interval(differences: Array) -> Estimate:
    """Return the mean of paired differences in {-1, 0, 1}, with Agresti and Min's (2005) interval.

    The interval has a positive width even if every difference is 0.
    """
    count = len(differences) + 2
    mean = float(np.mean(differences))
    net_difference = float(differences.sum())
    discordant_count = np.count_nonzero(differences) + 1
    half_width = (
        float(ndtri(0.975)) * math.sqrt(discordant_count - net_difference**2 / count) / count
    )
    low = max(net_difference / count - half_width, -1.0)
    high = min(net_difference / count + half_width, 1.0)
    return {"mean": mean, "low": min(low, mean), "high": max(high, mean)}
