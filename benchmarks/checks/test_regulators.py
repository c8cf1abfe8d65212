"""The adaptive critics, planners and batch methods approach the known optimal control."""

import numpy as np
import pytest
from scipy.linalg import solve_discrete_are

from simyard.services import evaluate, load_policy, train
from simyard.services.agents.resolution import bind_agent

A = np.array([[1, 0.004884], [0, 0.953961]])
B = np.array([[0.002143], [0.850495]])
Q = np.diag([5, 0.01])
R = np.array([[0.01]])
GAMMA = 0.95
RICCATI = solve_discrete_are(GAMMA**0.5 * A, GAMMA**0.5 * B, Q, R)
GAIN = GAMMA * np.linalg.solve(R + GAMMA * B.T @ RICCATI @ B, B.T @ RICCATI @ A)
# No state or input limit is reached from these states.
INITIAL_STATES = np.random.default_rng(0).uniform(-1, 1, (100, 2)) * [0.4, 3]


def compute_excess_cost(policy):
    """Return the relative excess of the discounted cost of `policy` over the LQR's."""
    x = INITIAL_STATES
    cost = 0
    for step in range(150):
        u = 10 * policy(x)
        cost += GAMMA**step * ((x @ Q * x).sum() + (u @ R * u).sum())
        x = x @ A.T + u @ B.T
    return cost / (INITIAL_STATES @ RICCATI * INITIAL_STATES).sum() - 1


@pytest.mark.parametrize(
    ("algo", "options"),
    [("hdp", {}), ("adhdp", {}), ("dhp", {}), ("gdhp", {}), ("dhp", {"model": "learned"})],
)
def test_adaptive_critic_matches_lqr(algo, options, tmp_path):
    settings = {"task.start_spread": 0.2, "algo": options}
    train("dc-motor", algo=algo, out=tmp_path, settings=settings)
    policy = load_policy(tmp_path)
    assert abs(compute_excess_cost(policy)) < 0.02
    np.testing.assert_allclose(
        np.linalg.lstsq(INITIAL_STATES, -10 * policy(INITIAL_STATES))[0].T, GAIN, rtol=0.02
    )


def test_fuzzy_q_iteration_approaches_lqr(tmp_path):
    train("dc-motor", out=tmp_path)
    assert 0 <= compute_excess_cost(load_policy(tmp_path)) < 0.02


def test_continuous_planner_approaches_lqr():
    agent = bind_agent("dc-motor", "optimistic-continuous", {"task": {}, "algo": {}}, None).agent
    assert 0 <= compute_excess_cost(agent.act) < 0.1


def test_fuzzy_policy_stabilizes_two_link_arm():
    assert evaluate("two-link", "fuzzy-q-iteration")["metrics"]["success"]["mean"] == 1
    assert evaluate("two-link", "random", episodes=20)["metrics"]["success"]["mean"] == 0


@pytest.fixture(scope="module")
def planned_return():
    return evaluate("dc-motor", "fuzzy-q-iteration")["metrics"]["discounted_return"]["mean"]


@pytest.mark.parametrize(
    ("algo", "options"),
    [("lspi", {}), ("fitted-q", {}), ("fitted-q", {"approximator": "network"})],
)
def test_batch_method_approaches_planner_return(algo, options, planned_return, tmp_path):
    learned = train("dc-motor", algo=algo, out=tmp_path, settings={"algo": options})["eval"]
    assert learned["metrics"]["discounted_return"]["mean"] > 1.05 * planned_return
