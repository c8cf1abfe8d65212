"""The dynamic programming solvers, checked against published tables, QuantEcon and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from quantecon.markov import DiscreteDP, random_discrete_dp
from scipy import sparse

from simyard.services import InputError, evaluate, finite_model, gamma_for, solve

METHODS = "value-iteration", "q-iteration", "policy-iteration", "modified-policy-iteration"
parametrize_method = pytest.mark.parametrize("method", METHODS)


@pytest.mark.parametrize(
    ("slip", "table"),
    [
        (False, [[1, 0.625], [0.5, 1.25], [0.625, 2.5], [1.25, 5]]),
        (
            True,
            [
                [0.887899, 0.457504],
                [0.466966, 0.852278],
                [0.593968, 1.915399],
                [1.344366, 4.376092],
            ],
        ),
    ],
)
def test_cleaning_robot_q_values(slip, table):
    result = solve("cleaning-robot", "q-iteration", settings={"task.slip": slip})
    np.testing.assert_allclose(result["q_values"], [[0, 0], *table, [0, 0]], atol=1e-6)
    assert result["policy"][1:5] == [-1, 1, 1, 1]


def test_machine_replacement_q_values():
    result = solve("machine-replacement", "q-iteration")
    wait_values = [8.256340, 7.844498, 7.554466, 7.387636, 7.287636]
    np.testing.assert_allclose(
        np.transpose(result["q_values"]), [wait_values, [7.430706] * 5], atol=1e-6
    )
    assert result["policy"] == ["wait"] * 3 + ["replace"] * 2


@parametrize_method
def test_paper_toss_values(method):
    result = solve("paper-toss", method)
    state_indices = [result["states"].index(state) for state in ([0, 1], [2, 2], [-5, -5])]
    np.testing.assert_allclose(
        np.take(result["values"], state_indices), [0.686863, 0.512, 0.262144], atol=1e-6
    )
    if method == "q-iteration":
        throw_value = result["q_values"][state_indices[2]][result["actions"].index("throw 50")]
        assert throw_value == pytest.approx(-0.0889, abs=1e-4)


def test_gamma_for_horizon():
    assert gamma_for(60) == pytest.approx(0.9513, abs=1e-4)
    assert solve("cliff", horizon=60)["gamma"] == gamma_for(60)


@parametrize_method
@given(
    states=st.integers(1, 30),
    actions=st.integers(1, 5),
    gamma=st.sampled_from([0, 0.5, 0.99]),
    tolerance=st.sampled_from([1, 1e-3, 1e-9]),
    seed=st.integers(0, 999),
)
def test_error_bound_against_quantecon(method, states, actions, gamma, tolerance, seed):
    reference = random_discrete_dp(states, actions, gamma, k=min(2, states), random_state=seed)
    reference.R[::2, 1:2] = -np.inf
    expected = DiscreteDP(reference.R, reference.Q, gamma).solve("policy_iteration")
    result = solve(
        finite_model(reference.Q, reference.R, gamma),
        method,
        settings={"algo.tolerance": tolerance},
    )
    assert np.abs(result["values"] - expected.v).max() <= result["error_bound"] + 1e-12
    assert result["error_bound"] <= tolerance
    assert tolerance > 1e-6 or result["policy"] == expected.sigma.tolist()


@pytest.mark.parametrize("method", METHODS[2:])
@pytest.mark.parametrize(("states", "max_jump"), [(70_000, 70_000), (2000, 2)])
def test_large_fast_and_slow_mixing_models(method, states, max_jump):
    rng = np.random.default_rng(0)
    rows = np.arange(states * 3).repeat(4)
    next_states = (rows // 3 + rng.integers(-max_jump, max_jump + 1, len(rows))) % states
    matrix = sparse.csr_matrix(
        (np.full(len(rows), 0.25), (rows, next_states)), (states * 3, states)
    )
    rewards = rng.normal(size=(states, 3))
    reference = DiscreteDP(rewards.ravel(), matrix, 0.99, *np.divmod(np.arange(states * 3), 3))
    expected = reference.solve("mpi", epsilon=1e-9, max_iter=10**4).v
    result = solve(finite_model(matrix, rewards, 0.99), method)
    np.testing.assert_allclose(result["values"], expected, rtol=0, atol=2e-8)


@parametrize_method
@given(seed=st.integers(0, 999))
def test_undiscounted_values_match_linear_program(method, seed):
    from scipy.optimize import linprog

    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.full(8, 0.1), (8, 3))
    probabilities[:, 0] = 0.8 * probabilities[:, 0] + 0.2 * np.eye(8)[7]
    probabilities[:, 1] = np.eye(8)  # A zero-cost self-loop, which must not be selected.
    rewards = -rng.random((8, 3)) * [1, 0, 1]
    constraints = (probabilities - np.eye(8)[:, None])[:7, :, :7].reshape(21, 7)
    expected = linprog(np.ones(7), constraints, -rewards[:7].ravel(), bounds=(None, None)).x
    result = solve(finite_model(probabilities, rewards, 1, ends=[7]), method)
    np.testing.assert_allclose(result["values"], [*expected, 0], atol=1e-6)
    assert 1 not in result["policy"][:7]


@parametrize_method
def test_frozen_lake_success_probability(method):
    result = solve("FrozenLake-v1", method, gamma=1)
    assert abs(result["start_value"] - 14 / 17) <= result["error_bound"] <= 1e-8
    evaluation = solve("FrozenLake-v1", agent=result["policy"], gamma=1)
    assert evaluation["start_value"] == pytest.approx(14 / 17)


def test_cliff_with_improbable_shortest_path():
    rows = ["." * 400] * 2 + ["S" + "C" * 398 + "G"]
    result = solve("gridworld", settings={"task.map": rows, "task.slip": 0.2})
    assert result["error_bound"] < 1e-3
    assert -5000 < result["start_value"] < -400


@parametrize_method
def test_nonterminating_undiscounted_model_is_rejected(method):
    with pytest.raises(InputError, match="from state 1 never terminates"):
        solve("machine-replacement", method, gamma=1)
    with pytest.raises(InputError, match=r"diverge.*cycle from state \[\d+, \d+\] has positive"):
        solve("gridworld", method, settings={"task.step_cost": -1})


@pytest.mark.parametrize("method", ["linear-solve", "policy-evaluation"])
def test_policy_evaluation_matches_dense_solve(method):
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(6), (6, 3))
    rewards = rng.normal(size=(6, 3))
    policy = rng.dirichlet(np.ones(3), 6)
    policy_transitions = np.einsum("sa,sat->st", policy, probabilities)
    policy_rewards = (policy * rewards).sum(axis=1)
    result = solve(finite_model(probabilities, rewards, 0.9), method, agent=policy)
    np.testing.assert_allclose(
        result["values"],
        np.linalg.solve(np.eye(6) - 0.9 * policy_transitions, policy_rewards),
        atol=1e-8,
    )


def test_random_policy_gridworld_values():
    """The expected values are those of Sutton and Barto's 4 x 4 gridworld."""
    settings = {"task.map": ["G...", "....", ".S..", "...G"], "task.step_cost": 1}
    result = solve("gridworld", agent="random", settings=settings)
    np.testing.assert_allclose(result["values"][:8], [0, -14, -20, -22, -14, -18, -20, -20])


@pytest.mark.parametrize("task", ["cleaning-robot", "machine-replacement", "paper-toss"])
def test_rollout_return_matches_start_value(task):
    metrics = evaluate(task, "policy-iteration", episodes=2000, seed=1)["metrics"]
    estimate = metrics["discounted_return"]
    assert abs(estimate["mean"] - solve(task)["start_value"]) < estimate["high"] - estimate["low"]
