"""Approximate dynamic programming and online planning."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simyard.services import evaluate, finite_model, solve
from simyard.services.agents.resolution import bind_agent


@pytest.mark.parametrize("agent", ["fuzzy-q-iteration", "optimistic", "optimistic-continuous"])
def test_pendulum_swing_up(agent):
    settings = {"task.episode_steps": 300}
    result = evaluate("pendulum", agent, episodes=1, settings=settings)
    assert result["metrics"]["success"]["mean"] == 1


def test_fuzzy_q_iteration_on_gymnasium_dynamics():
    assert evaluate("MountainCar-v0", "fuzzy-q-iteration")["metrics"]["return"]["mean"] > -102


@given(seed=st.integers(0, 999), outcomes=st.sampled_from([1, 2]), ends=st.sampled_from([(), (0,)]))
def test_tree_bounds_enclose_q_values_and_tighten(seed, outcomes, ends):
    rng = np.random.default_rng(seed)
    probabilities = np.eye(6)[rng.integers(6, size=(outcomes, 6, 3))].mean(axis=0)
    rewards = rng.normal(rng.normal(), 1, (6, 3))
    rewards[::2, 0] = -np.inf
    model = finite_model(probabilities, rewards, 0.6, ends=ends)
    q_values = np.array(solve(model, "q-iteration")["q_values"], float)
    gaps = []
    for budget in (2, 100):
        options = {"algo.budget": budget}
        agent = bind_agent(model, "optimistic", {"task": {}, "algo": {}}, options).agent
        lower, upper = agent.compute_action_bounds(model.state_vectors)
        allowed = ~np.isnan(q_values)
        assert (lower[allowed] - 1e-7 <= q_values[allowed]).all()
        assert (q_values[allowed] <= upper[allowed] + 1e-7).all()
        assert np.isneginf(upper[~allowed]).all()
        gaps.append((upper.max(axis=1) - lower.max(axis=1)).max())
    assert gaps[1] <= gaps[0] / 2 + 1e-9


@pytest.mark.parametrize(
    ("task", "settings"), [("cleaning-robot", {"task.slip": True}), ("machine-replacement", {})]
)
def test_optimistic_planner_on_stochastic_tasks(task, settings):
    planner_value = solve(task, agent="optimistic", settings=settings)["start_value"]
    assert planner_value == pytest.approx(solve(task, settings=settings)["start_value"], rel=0.01)
