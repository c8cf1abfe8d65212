"""The Markov chain that a policy induces, and solvers of x = b + gamma P x on it."""

from typing import Any

import numpy as np

from simyard.controllers.dynamic_programming.bellman import BellmanTable, compute_span
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_kernel
from simyard.sims.mdp.finite import map_chunks

# A sweep that leaves more than this fraction of the residual indicates slow mixing.
_SLOW_MIXING_RATIO = 0.9
_MAX_SWEEPS = 200
_KRYLOV_STEPS = 100
_MAX_DIRECT_SOLVE_STATES = 500


class PolicyChain:
    """The transition rows that a policy selects, copied contiguously for cache locality.

    A float32 `dtype` halves the probabilities' memory, and suffices for a value correction.
    """

    def __init__(
        self, table: BellmanTable, state_count: int, gamma: float, can_terminate: bool, dtype: type
    ) -> None:
        self._table = table
        self._gamma = gamma
        self._can_terminate = can_terminate
        self._dtype = dtype
        self._row_offsets, self._row_stops = np.zeros((2, state_count + 1), np.uint32)
        _fill_row_offsets(table, self._row_offsets)
        self._next_states = np.zeros(self._row_offsets[-1], np.uint32)
        self._probabilities: Array = np.zeros(self._row_offsets[-1], dtype)
        self._policy = np.full(state_count, -1)
        self._mixes_slowly = False

    @property
    def rewards(self) -> Array:
        return np.asarray(
            self._table.rewards.reshape(len(self._policy), -1)[self._state_action_indices]
        )

    def set_policy(self, policy: Array) -> None:
        arrays = self._table, policy, self._policy, *self._csr_arrays
        map_chunks(
            lambda *chunk: _copy_changed_rows(*arrays, *chunk),
            len(policy),
            len(self._probabilities),
        )

    def propagate_values(self, values: Array) -> Array:
        """Return gamma P values."""
        return self._run_sweep(0 * values, values, np.empty_like(values))[0]

    def solve_approximately(self, b: Array, rtol: float, from_below: bool) -> Array:
        """Return an x whose residual's span is about `rtol` times the span of `b`.

        Sweeps converge at the chain's mixing rate. If that is slow, BiCGSTAB takes over, unless x
        must approach the solution `from_below`, as sweeps do for a positive `b`.
        """
        offset = 0 if self._can_terminate else b.mean()
        scale = np.abs(b).max()
        b = ((b - offset) / scale).astype(self._dtype)
        x = b.copy()
        buffer = np.empty_like(b)
        previous_span = np.inf
        target_span = rtol * compute_span(b.min(), b.max(), self._can_terminate)
        skip_krylov = from_below
        for sweep_index in range(_MAX_SWEEPS):
            (x, span), buffer = self._run_sweep(b, x, buffer), x
            if span <= target_span:
                break
            self._mixes_slowly |= sweep_index > 3 and span > _SLOW_MIXING_RATIO * previous_span
            if self._mixes_slowly and not skip_krylov:
                skip_krylov = True
                krylov_solution = self._solve_krylov(b, x, rtol)
                if self._run_sweep(b, krylov_solution, buffer)[1] < span:
                    x = buffer
                    break
            previous_span = span
        return np.asarray(scale * x.astype(float) + (offset and offset / (1 - self._gamma)))

    def solve_exactly(self, b: Array) -> Array:
        """Return x by BiCGSTAB, which suits fast mixing, or else by LU, which suits local moves."""
        from scipy import sparse
        from scipy.sparse.linalg import splu

        if len(b) > _MAX_DIRECT_SOLVE_STATES:
            x = self._solve_krylov(b, b, 1e-13, 2 * _KRYLOV_STEPS)
            if np.abs(b + self.propagate_values(x) - x).max() <= 1e-11 * np.abs(b).max():
                return x
        system = sparse.eye_array(len(b)) - self._gamma * self.to_matrix()
        return np.asarray(splu(system.tocsc()).solve(b))

    def to_matrix(self) -> Any:
        table = BellmanTable(
            self._row_offsets, self._next_states, self._probabilities, self._policy
        )
        return to_csr_matrix(table, len(self._policy))

    @property
    def _state_action_indices(self) -> tuple[Array, Array]:
        return np.arange(len(self._policy)), self._policy

    @property
    def _csr_arrays(self) -> tuple[Array, Array, Array, Array]:
        return self._row_offsets, self._row_stops, self._next_states, self._probabilities

    def _run_sweep(self, b: Array, x: Array, out: Array) -> tuple[Array, float]:
        arrays = *self._csr_arrays, self._dtype(self._gamma), b, x, out
        map_chunks(lambda *chunk: _sweep_states(*arrays, *chunk), len(x), len(self._probabilities))
        change = out - x
        return out, compute_span(change.min(), change.max(), self._can_terminate)

    def _solve_krylov(
        self, b: Array, x: Array, rtol: float, max_iterations: int = _KRYLOV_STEPS
    ) -> Array:
        from scipy.sparse.linalg import LinearOperator, bicgstab

        def apply_system(vector: Array) -> Array:
            out = np.empty_like(vector)
            arrays = *self._csr_arrays, self._dtype(-self._gamma), vector, vector, out
            map_chunks(
                lambda *chunk: _sweep_states(*arrays, *chunk), len(vector), len(self._probabilities)
            )
            return out

        system = LinearOperator((len(x),) * 2, apply_system, dtype=self._dtype)
        scale = np.abs(b).max()
        with np.errstate(all="ignore"):
            return np.asarray(
                scale * bicgstab(system, b / scale, x / scale, rtol=rtol, maxiter=max_iterations)[0]
            )


def to_csr_matrix(table: BellmanTable, state_count: int) -> Any:
    """Return a SciPy CSR matrix. The arrays are copied, because SciPy may reorder them."""
    from scipy import sparse

    arrays = table.probabilities, table.next_states.view(np.int32), table.row_offsets.view(np.int32)
    matrix = sparse.csr_array(arrays, (len(table.rewards), state_count), copy=True)
    matrix.eliminate_zeros()
    return matrix


@jit_kernel
def _fill_row_offsets(table: BellmanTable, row_offsets: Array) -> None:
    """Reserve space for the longest row of each state."""
    action_count = len(table.rewards) // (len(row_offsets) - 1)
    for state in range(len(row_offsets) - 1):
        max_row_length = np.uint64(0)
        for row in range(np.uint64(state * action_count), np.uint64((state + 1) * action_count)):
            max_row_length = max(
                max_row_length, table.row_offsets[row + np.uint64(1)] - table.row_offsets[row]
            )
        row_offsets[state + 1] = row_offsets[state] + max_row_length


@jit_kernel
def _copy_changed_rows(
    table: BellmanTable,
    policy: Array,
    cached_policy: Array,
    row_offsets: Array,
    row_stops: Array,
    next_states: Array,
    probabilities: Array,
    start: int,
    stop: int,
) -> None:
    action_count = len(table.rewards) // len(policy)
    for state in range(start, stop):
        if policy[state] != cached_policy[state]:
            row = state * action_count + policy[state]
            cached_policy[state] = policy[state]
            entry = np.uint64(table.row_offsets[row])
            entry_stop = table.row_offsets[row + 1]
            row_stops[state] = row_offsets[state] + (entry_stop - entry)
            for slot in range(row_offsets[state], row_offsets[state + 1]):
                if entry < entry_stop:
                    next_states[slot] = table.next_states[entry]
                    probabilities[slot] = table.probabilities[entry]
                    entry += np.uint64(1)
                else:
                    probabilities[slot] = 0


@jit_kernel
def _sweep_states(
    row_offsets: Array,
    row_stops: Array,
    next_states: Array,
    probabilities: Array,
    gamma: float,
    b: Array,
    x: Array,
    out: Array,
    start: int,
    stop: int,
) -> None:
    for state in range(np.uint64(start), np.uint64(stop)):
        total = gamma - gamma  # Zero, in the chain's precision.
        for entry in range(row_offsets[state], row_stops[state]):
            total += probabilities[entry] * x[next_states[entry]]
        out[state] = b[state] + gamma * total
