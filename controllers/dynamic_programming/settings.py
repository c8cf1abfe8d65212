"""Dynamic programming options, separate from the kernels so that importing them avoids Numba."""

from enum import Enum

from simyard.sims.common.errors import InputError


class PolicyEvaluation(Enum):
    """How accurately the policy is evaluated between two improvement steps."""

    NONE = "none"
    PARTIAL = "partial"
    EXACT = "exact"


def gamma_for(horizon: float, weight: float = 0.05) -> float:
    """Return the discount factor at which a reward `horizon` steps ahead has this `weight`."""
    if not (1 <= horizon < float("inf") and 0 < weight < 1):
        raise InputError("horizon must be at least 1 step, and weight between 0 and 1.")
    return float(weight ** (1 / horizon))
