"""The significance test for stopping a sweep's configuration early."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtr

FALSE_STOP_PROBABILITY = 0.05
"""The maximum probability, over a sweep, of stopping a configuration as good as the others."""


def is_significantly_worse(
    returns: Sequence[float], competitor_returns: Sequence[Sequence[float]], analysis_count: int
) -> bool:
    """Return whether the mean of `returns` is significantly below that of any competitor.

    Each sample holds one return per seed. The significance level is Bonferroni-corrected for all
    competitors, including those with no seeds yet, and for `analysis_count` interim analyses.

    Two one-sided t-tests must agree. Welch's test alone would stop a configuration whose few seeds
    are all low by chance, with a small sample variance. The test with variance pooled over all
    configurations avoids that, but alone would stop one that is merely noisier than the rest.
    """
    samples = [sample for sample in (returns, *competitor_returns) if len(sample) > 1]
    if len(returns) < 2 or len(samples) < 2:
        return False
    significance_level = FALSE_STOP_PROBABILITY / (len(competitor_returns) * analysis_count)
    counts = np.array([len(sample) for sample in samples])
    means = np.array([np.mean(sample) for sample in samples])
    variances = np.array([np.var(sample, ddof=1) for sample in samples])
    differences = means[0] - means[1:]
    # Deterministic configurations have zero variance: t is infinite, or NaN for equal means.
    with np.errstate(divide="ignore", invalid="ignore"):
        squared_errors = variances / counts
        welch_variance = squared_errors[0] + squared_errors[1:]
        terms = squared_errors**2 / (counts - 1)
        welch_dof = np.nan_to_num(welch_variance**2 / (terms[0] + terms[1:]), nan=1)
        welch_p = stdtr(welch_dof, differences / np.sqrt(welch_variance))
        pooled_variance = np.average(variances, weights=counts - 1)
        pooled_error = np.sqrt(pooled_variance * (1 / counts[0] + 1 / counts[1:]))
        pooled_p = stdtr(np.sum(counts - 1), differences / pooled_error)
    return bool(np.any((welch_p < significance_level) & (pooled_p < significance_level)))
