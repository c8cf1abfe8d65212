"""The transition data sets of the batch methods, from a model or from episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from simyard.controllers.learning.common.env_stepper import EnvStepper
from simyard.controllers.linear.approximators import ObservationBounds
from simyard.controllers.policies.distributions import Categorical
from simyard.sims.common.arrays import Array
from simyard.sims.mdp.dynamics import Dynamics
from simyard.sims.mdp.finite import FiniteModel
from simyard.sims.vector.env_batch import wrap_user_errors

# The sample weight of a model row. It makes the ridge penalty negligible.
_MODEL_ROW_WEIGHT = 1000.0


class TransitionBatch(NamedTuple):
    points: Array
    action_indices: Array
    rewards: Array
    discounts: Array
    """[n]: 0 where the episode terminated."""
    next_points: Array
    next_action_masks: Array
    """[n, num_actions], or [n, 0] if every action is allowed."""
    sample_weights: Array
    """[n]: the number of samples that each row counts as."""

    def to_arrays(self) -> dict[str, Array]:
        """Return the fields under their checkpoint keys."""
        return {
            "points": self.points,
            "choices": self.action_indices,
            "rewards": self.rewards,
            "discounts": self.discounts,
            "next_points": self.next_points,
            "next_allowed": self.next_action_masks,
            "shares": self.sample_weights,
        }

    @staticmethod
    def from_arrays(arrays: dict[str, Array]) -> TransitionBatch:
        """Invert `to_arrays`."""
        return TransitionBatch(
            points=arrays["points"],
            action_indices=arrays["choices"],
            rewards=arrays["rewards"],
            discounts=arrays["discounts"],
            next_points=arrays["next_points"],
            next_action_masks=arrays["next_allowed"],
            sample_weights=arrays["shares"],
        )

    def append_batch(self, newer: TransitionBatch, max_size: int) -> TransitionBatch:
        """Return the last `max_size` transitions of this batch followed by `newer`."""
        return TransitionBatch._make(
            np.concatenate(field)[-max_size:] for field in zip(self, newer, strict=True)
        )

    def get_next_states(self) -> NextStates:
        rows = np.union1d(np.flatnonzero(self.discounts), [0])  # Row 0 keeps it nonempty.
        shape = len(self.discounts), len(rows)
        discounts = sparse.csr_array((self.discounts[rows], (rows, np.arange(len(rows)))), shape)
        return NextStates(self.next_points[rows], self.next_action_masks[rows], discounts)

    def get_value_bounds(self, gamma: float) -> tuple[float, float]:
        """Return the lowest and highest discounted return that these rewards can produce."""
        horizon = 1 / max(1 - gamma, 1e-9)
        return horizon * min(self.rewards.min(), 0), horizon * max(self.rewards.max(), 0)


class NextStates(NamedTuple):
    """The next states of the nonterminal transitions."""

    points: Array
    action_masks: Array
    discounts: Any
    """[samples, points], sparse: each transition's discount, in its next state's column."""

    def compute_max_values(self, q_values: Array) -> Array:
        # Transposed, since NumPy reduces slowly along a short last axis.
        return np.asarray(
            np.ascontiguousarray(mask_q_values(q_values, self.action_masks).T).max(axis=0)
        )


def mask_q_values(q_values: Array, action_masks: Array | None) -> Array:
    return (
        q_values
        if action_masks is None or not action_masks.size
        else np.where(action_masks, q_values, -np.inf)
    )


def enumerate_transitions(model: FiniteModel, gamma: float) -> TransitionBatch:
    """Return every transition, weighted by probability. Sampling would add maximization bias."""
    table = model.table
    rows = np.arange(table.rewards.size).repeat(np.diff(table.row_offsets))
    is_possible = (table.rewards.ravel()[rows] > -np.inf) & (table.probabilities > 0)
    states, action_indices = np.divmod(rows[is_possible], len(model.actions))
    next_states = table.next_states[is_possible]
    rewards = table.rewards[states, action_indices] * gamma**model.reward_delay
    action_masks = (
        np.zeros((len(states), 0), bool)
        if model.action_mask is None
        else model.action_mask[next_states]
    )
    points, next_points = model.state_vectors[[states, next_states]].astype(float)
    discounts = gamma * (model.continuation_probabilities[is_possible] > 0)
    sample_weights = _MODEL_ROW_WEIGHT * table.probabilities[is_possible]
    return TransitionBatch(
        points, action_indices, rewards, discounts, next_points, action_masks, sample_weights
    )


def sample_transitions(
    dynamics: Dynamics,
    distribution: Categorical,
    bounds: ObservationBounds,
    sample_count: int,
    gamma: float,
    rng: np.random.Generator,
) -> TransitionBatch:
    """Try every action from quasi-random states, so that errors cancel in the action gaps."""
    from scipy.stats import qmc

    state_indices, action_indices = np.divmod(
        np.arange(sample_count), distribution.joint_action_count
    )
    unit_points = qmc.Halton(len(bounds.low), rng=rng).random(state_indices[-1] + 1)[state_indices]
    points = bounds.low + unit_points * (bounds.high - bounds.low)
    with wrap_user_errors("in the task's model"):
        next_states, rewards, terminated = dynamics.step(
            points, distribution.decode(distribution.joint_actions)[action_indices]
        )
    empty_masks = np.zeros((sample_count, 0), bool)
    return TransitionBatch(
        points,
        action_indices,
        rewards,
        gamma * ~terminated,
        next_states,
        empty_masks,
        np.ones(sample_count),
    )


def collect_transitions(
    stepper: EnvStepper,
    select_actions: Callable[[Array, Array], Array],
    sample_count: int,
    gamma: float,
) -> TransitionBatch:
    """Step the environments. `select_actions` maps points and action masks to action indices."""
    chunks = []
    steps_taken = 0
    while steps_taken < sample_count:
        points = stepper.observation_batch.points
        action_indices = select_actions(*stepper.observation_batch)
        transition, next_observations = stepper.step_discrete(action_indices)
        discounts = gamma**transition.duration * ~transition.terminated
        chunks.append(
            [
                field[transition.valid]
                for field in (
                    points,
                    action_indices,
                    transition.reward,
                    discounts,
                    *next_observations,
                )
            ]
        )
        steps_taken += len(chunks[-1][0])
    return TransitionBatch._make(
        [*map(np.concatenate, zip(*chunks, strict=True)), np.ones(steps_taken)]
    )
