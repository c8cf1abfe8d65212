"""Staged reward terms. Each stage is worth more than all before it (Gu et al. 2023)."""

import numpy as np

from simyard.sims.arm.manipulation.features import Features
from simyard.sims.arm.manipulation.model import ManipulationModel
from simyard.sims.common.arrays import Array


def compute_grasp_terms(model: ManipulationModel, features: Features) -> dict[str, Array]:
    """Return the terms for reaching, holding and carrying an object. They sum to at most 1."""
    reach = _compute_closeness(model, features.reach, 8)
    alignment = 0.75 + 0.25 * np.cos(np.minimum(4 * np.abs(features.yaw_error), np.pi))
    return {
        "reach": 0.2 * np.where(features.held, 1.0, reach * alignment),
        "hold": 0.2 * features.held,
        "carry": features.held * _compute_carry_term(model, features),
    }


def compute_push_terms(model: ManipulationModel, features: Features) -> dict[str, Array]:
    """Return the terms for getting behind an object and pushing it. They sum to at most 1."""
    is_at_goal = np.linalg.norm(features.carry, axis=1) < model.tolerance
    return {
        "reach": 0.2 * np.where(is_at_goal, 1.0, _compute_closeness(model, features.reach, 8)),
        "carry": 4 / 3 * _compute_carry_term(model, features),
    }


def _compute_carry_term(model: ManipulationModel, features: Features) -> Array:
    coarse = _compute_closeness(model, features.carry, 5)
    return 0.4 * coarse + 0.2 * _compute_closeness(model, features.carry, 30)


def _compute_closeness(model: ManipulationModel, errors: Array, sharpness: float) -> Array:
    """Return `1 - tanh(sharpness * distance)`, with the distance in a nominal arm's meters."""
    distances = np.sqrt(np.square(errors).sum(axis=1))
    return np.asarray(1 - np.tanh(sharpness / model.scale * distances))
