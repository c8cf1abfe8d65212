"""Build and validate a finite model, from lists of outcomes or from a user's arrays."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.jit.kernels import jit_kernel
from simyard.sims.mdp.finite import (
    FiniteModel,
    Termination,
    TransitionTable,
    check_model_size,
    map_chunks,
)
from simyard.sims.mdp.grid_layout import GridLayout

_SUM_TOLERANCE = 1e-5  # Probabilities whose sum is farther than this from 1 are rejected.
_RENORMALIZE_THRESHOLD = 1e-13  # Smaller errors above this are removed by renormalizing.
_VALID_LAYOUTS_MESSAGE = (
    "Valid choices: an array [states, actions, states], a matrix [states * actions, states] with "
    "row state * actions + action, or a list with a matrix [states, states] for each action."
)


def build_from_outcomes(
    states: Sequence[Any],
    actions: Sequence[Any],
    groups: Iterable[Sequence[Any]],
    *,
    gamma: float | None = None,
    start_weights: Array | None = None,
    max_episode_steps: int = 1000,
    coordinates: Array | None = None,
    reward_delay: int = 0,
    reward_noise_std: float = 0.0,
    exploration_weights: Array | None = None,
    grid_layout: GridLayout | None = None,
) -> FiniteModel:
    """Build a model from `groups` of outcomes. The keywords are fields of `FiniteModel`.

    Each group is (state, action, next state, probability, reward, termination), as arrays that
    broadcast together. An action with no outcome is forbidden.
    """
    flat_groups = [[column.ravel() for column in np.broadcast_arrays(*group)] for group in groups]
    columns = [np.concatenate(column_parts) for column_parts in zip(*flat_groups, strict=True)]
    rows = columns[0].astype(int) * len(actions) + columns[1]
    row_count = len(states) * len(actions)
    order = np.flatnonzero(columns[3] != 0)
    order = order[np.argsort(rows[order], kind="stable")]
    next_states, probabilities, outcome_rewards, terminations = (
        column[order] for column in columns[2:]
    )
    rewards = np.bincount(rows[order], probabilities * outcome_rewards, row_count)
    rewards[np.bincount(rows, minlength=row_count) == 0] = -np.inf
    table = TransitionTable(
        np.searchsorted(rows[order], np.arange(row_count + 1)).astype(np.uint32),
        next_states.astype(np.uint32),
        probabilities.astype(float),
        rewards.reshape(len(states), len(actions)),
        outcome_rewards.astype(float),
        terminations.astype(np.int8) if terminations.any() else np.zeros(0, np.int8),
    )
    model = FiniteModel(
        table,
        states,
        actions,
        gamma=gamma,
        start_weights=start_weights,
        max_episode_steps=max_episode_steps,
        coordinates=coordinates,
        reward_delay=reward_delay,
        reward_noise_std=reward_noise_std,
        exploration_weights=exploration_weights,
        grid_layout=grid_layout,
    )
    return _validate_model(model)[0]


def finite_model(
    transitions: Any,
    rewards: Any,
    gamma: float | None = None,
    *,
    ends: Any = (),
    starts: Any = None,
    states: Sequence[Any] | None = None,
    actions: Sequence[Any] | None = None,
    limit: int = 1000,
) -> FiniteModel:
    """Build a task from dense or SciPy sparse arrays. Large arrays are used without copying.

    `transitions` is [states, actions, states], or [states * actions, states], or a list with a
    [states, states] matrix for each action. `rewards` is [states, actions], where -inf forbids an
    action, or has the layout of `transitions`. An episode terminates on entering one of the state
    indices `ends`, or an absorbing state with zero reward. `starts` is the initial-state
    distribution, `states` and `actions` are labels, and an episode is truncated at `limit` steps.
    """
    matrix = _to_csr_matrix(transitions, "transitions")
    shape = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
    check_model_size(max(matrix.nnz, matrix.shape[0]))
    if gamma is not None and not 0 <= gamma <= 1:
        raise InputError(f"Bad value {gamma!r} for gamma: it should be from 0 to 1.")
    if not (isinstance(limit, int | np.integer) and limit >= 1):
        raise InputError(f"Bad value {limit!r} for limit: it should be a positive integer.")
    table = TransitionTable(
        matrix.indptr.astype(np.int32, copy=False).view(np.uint32),
        matrix.indices.astype(np.int32, copy=False).view(np.uint32),
        np.ascontiguousarray(matrix.data, float),
        *_parse_rewards(rewards, matrix, shape),
        np.zeros(0, np.int8),
    )
    labels = map(_parse_labels, (states, actions), shape, ("states", "actions"), strict=True)
    is_terminal = np.zeros(shape[0], bool)
    try:
        is_terminal[np.asarray(ends) if np.size(ends) else []] = True
    except IndexError as error:
        raise InputError(f"ends must hold indices of states: {error}.") from None
    model = FiniteModel(table, *labels, gamma, _parse_starts(starts, shape[0]), limit)  # type: ignore[call-arg, arg-type]
    model, absorbing = _validate_model(_make_states_terminal(model, is_terminal))
    return _make_states_terminal(model, is_terminal | absorbing) if absorbing.any() else model


def _to_csr_matrix(value: Any, name: str) -> Any:
    """Convert `value` to a CSR matrix [states * actions, states]."""
    try:
        if isinstance(value, list | tuple) and value and hasattr(value[0], "shape"):
            matrices = [sparse.csr_array(matrix) for matrix in value]
            if any(matrix.shape != (matrices[0].shape[0],) * 2 for matrix in matrices):
                raise ValueError(f"the list's shapes are {[matrix.shape for matrix in matrices]}")
            order = (
                np.arange(len(matrices) * matrices[0].shape[0]).reshape(len(matrices), -1).T.ravel()
            )
            return sparse.vstack(matrices, "csr")[order]
        array = value if sparse.issparse(value) else np.asarray(value, float)
        shape = array.shape
        if isinstance(value, list | tuple) and len(shape) == 3 and len(set(shape)) == 1 < shape[0]:
            raise ValueError("with as many actions as states, nested lists are ambiguous")
        is_valid_shape = len(shape) in (2, 3) and all(shape) and shape[0] % shape[-1] == 0
        if not is_valid_shape or (len(shape) == 3 and shape[0] != shape[2]):
            raise ValueError(f"their shape is {shape}")
        return sparse.csr_array(array.reshape(-1, shape[2]) if len(shape) == 3 else array)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot use the {name}: {error}. {_VALID_LAYOUTS_MESSAGE}") from None


def _parse_rewards(rewards: Any, matrix: Any, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Return the expected rewards and the per-outcome rewards, which are empty if not provided."""
    if sparse.issparse(rewards) and rewards.shape == shape:
        rewards = rewards.toarray()
    is_matrix_list = (
        isinstance(rewards, list | tuple) and rewards and len(getattr(rewards[0], "shape", ())) == 2
    )
    if not (is_matrix_list or sparse.issparse(rewards)):
        try:
            rewards = np.ascontiguousarray(rewards, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"Cannot use the rewards: {error}") from None
        if rewards.shape in (shape, (matrix.shape[0],)):
            return rewards.reshape(shape), np.zeros(0)
    if not is_matrix_list and rewards.shape not in (matrix.shape, (*shape, shape[0])):
        raise InputError(
            f"The rewards have the shape {rewards.shape}, and the transitions have {shape[0]} "
            f"states and {shape[1]} actions. Valid choices: {shape}, or the transitions' layout."
        )
    if (reward_matrix := _to_csr_matrix(rewards, "rewards")).shape != matrix.shape:
        raise InputError(f"The list of rewards needs {shape[1]} matrices of {(shape[0],) * 2}.")
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    outcome_rewards = np.asarray(reward_matrix[rows, matrix.indices], float)
    expected_rewards = np.bincount(rows, matrix.data * outcome_rewards, matrix.shape[0])
    return expected_rewards.reshape(shape), outcome_rewards


def _parse_labels(labels: Sequence[Any] | None, count: int, name: str) -> Sequence[Any]:
    if labels is not None and len(labels) != count:
        raise InputError(f"There are {len(labels)} labels for {count} {name}.")
    if labels is None:
        return range(count)
    return list(labels.tolist() if isinstance(labels, np.ndarray) else labels)


def _parse_starts(value: Any, count: int) -> Array | None:
    if value is None:
        return None
    starts = np.zeros(0)
    with suppress(TypeError, ValueError):
        starts = np.asarray(value, float)
    if (
        starts.shape != (count,)
        or not (starts >= 0).all()
        or abs(starts.sum() - 1) > _SUM_TOLERANCE
    ):
        raise InputError(f"starts needs a probability for each of {count} states, summing to 1.")
    return starts


def _make_states_terminal(model: FiniteModel, is_terminal: Array) -> FiniteModel:
    """Replace every action of the `is_terminal` states by a self-loop with zero reward."""
    if not is_terminal.any():
        return model
    table = model.table
    action_count = len(model.actions)
    row_lengths = np.diff(table.row_offsets.astype(int))
    is_terminal_row = is_terminal.repeat(action_count)
    is_retained = ~is_terminal_row.repeat(row_lengths)
    row_lengths = np.where(is_terminal_row, 1, row_lengths)
    is_self_loop = is_terminal_row.repeat(row_lengths)

    def rebuild_column(column: Array, self_loop_value: Any) -> Array:
        result = np.empty(len(is_self_loop), column.dtype)
        result[is_self_loop] = self_loop_value
        result[~is_self_loop] = column[: len(is_retained)][is_retained]
        return result

    next_states = rebuild_column(table.next_states, np.flatnonzero(is_terminal_row) // action_count)
    table = TransitionTable(
        np.concatenate([[0], row_lengths.cumsum()]).astype(np.uint32),
        next_states,
        rebuild_column(table.probabilities, 1),
        np.where(is_terminal[:, None], 0, table.rewards),
        rebuild_column(table.outcome_rewards, 0)
        if len(table.outcome_rewards)
        else table.outcome_rewards,
        is_terminal.take(next_states, mode="clip") * np.int8(Termination.TERMINATED),
    )
    return replace(model, table=table)


def _validate_model(model: FiniteModel) -> tuple[FiniteModel, Array]:
    """Return the validated, renormalized model and a mask of its zero-reward absorbing states."""
    table = model.table
    state_count, action_count = model.shape
    absorbing = np.empty(state_count, bool)
    chunk_results = map_chunks(
        lambda *chunk: _validate_rows(table, absorbing, *chunk),
        state_count,
        len(table.probabilities),
    )
    for row in (row for row, _ in chunk_results if row >= 0):
        entries = slice(*table.row_offsets[row : row + 2])
        probabilities = table.probabilities[entries]
        reward = table.rewards.flat[row]
        if (table.rewards[row // action_count] == -np.inf).all():
            raise InputError(
                f"No action is allowed in state {model.states[row // action_count]!r}."
            )
        if not (probabilities >= 0).all():
            reason = f"a probability is {probabilities[~(probabilities >= 0)][0]:g}"
        elif not np.isfinite(reward):
            reason = f"the reward is {reward}"
        elif (table.next_states[entries] >= state_count).any():
            reason = f"an outcome is not one of the {state_count} states"
        else:
            reason = f"the probabilities sum to {probabilities.sum():.7g}, not 1"
        raise InputError(f"In {model.describe_row(row)}, {reason}.")
    if max(error for _, error in chunk_results) > _RENORMALIZE_THRESHOLD:
        rows = np.repeat(np.arange(state_count * action_count), np.diff(table.row_offsets))
        sums = np.bincount(rows, table.probabilities)
        probabilities = table.probabilities / np.where(sums > 0, sums, 1)[rows]
        model = replace(model, table=table._replace(probabilities=probabilities))
    return model, absorbing


@jit_kernel
def _validate_rows(
    table: TransitionTable, absorbing: Array, start: int, stop: int
) -> tuple[int, float]:
    """Check states `start` to `stop`, and fill in `absorbing` for them.

    Return the first invalid row or -1, and the largest deviation of a probability sum from 1.
    """
    state_count, action_count = table.rewards.shape
    max_sum_error = 0.0
    for state in range(start, stop):
        is_absorbing = True
        allowed_count = 0
        for action in range(action_count):
            row = state * action_count + action
            reward = table.rewards[state, action]
            total = 0.0
            self_loop_probability = 0.0
            is_valid = reward < np.inf
            for entry in range(table.row_offsets[row], table.row_offsets[row + 1]):
                probability = table.probabilities[entry]
                next_state = table.next_states[entry]
                is_valid &= (probability >= 0) & (next_state < state_count)
                total += probability
            if not is_valid or (reward > -np.inf and abs(total - 1) > _SUM_TOLERANCE):
                return row, max_sum_error
            if reward > -np.inf:
                allowed_count += 1
                max_sum_error = max(max_sum_error, abs(total - 1))
                if is_absorbing and reward == 0:
                    for entry in range(table.row_offsets[row], table.row_offsets[row + 1]):
                        self_loop_probability += table.probabilities[entry] * (
                            table.next_states[entry] == state
                        )
                is_absorbing &= self_loop_probability == total
        if not allowed_count:
            return state * action_count, max_sum_error
        absorbing[state] = is_absorbing
    return -1, max_sum_error
