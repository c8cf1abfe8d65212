"""The AEMS2 belief search, on Tiger, RockSample and the household task."""

import itertools
from functools import cache

import numpy as np
import pytest
from pomdps import make_rock_sample, make_tiger, run_episode

from simyard.controllers.dynamic_programming.solvers import solve_model
from simyard.controllers.planners.belief.finite import FinitePOMDP
from simyard.controllers.planners.belief.search import BeliefSearch
from simyard.controllers.planners.household.beliefs import SwitchesBeliefModel
from simyard.controllers.planners.household.value_table import SubsetValueTable
from simyard.services import InputError, finite_model
from simyard.sims.household.model import SwitchesModel
from simyard.sims.household.settings import SwitchesSettings


def make_home_model(**settings):
    return SwitchesModel(SwitchesSettings.parse(settings))


def assert_bounds_tighten(search, expected_value, budgets):
    gaps = []
    for budget in budgets:
        search.search(budget)
        lower, upper = search.bounds
        assert lower - 1e-3 <= expected_value <= upper + 1e-3
        gaps.append(upper - lower)
    assert (np.diff(gaps) < 0).all()
    return gaps


def test_tiger_bounds_and_actions():
    problem = make_tiger()
    search = BeliefSearch(problem, problem.start)
    assert_bounds_tighten(search, 19.37, (1, 10, 100, 2000))
    actions = [search.follow(0, 0) and search.search(200) for _ in range(3)]
    # It listens again after hearing the tiger on the left once, and opens right after three times.
    assert actions[0] == 0
    assert actions[2] == 2


def compute_exact_value(model, horizon):
    """Run expectimax over joint beliefs. The optimal plan almost surely ends before `horizon`."""
    grid = model.grid
    switch_states = np.array(list(itertools.product((0, 1), repeat=model.switch_count)))

    def compute_observation_value(cell, joint, steps_left):
        total = 0.0
        accuracy = grid.sensor_accuracy[cell]
        for readings in switch_states:
            weights = joint * np.where(switch_states == readings, accuracy, 1 - accuracy).prod(
                axis=1
            )
            if (probability := weights.sum()) > 1e-12:
                total += probability * compute_belief_value(
                    cell, tuple((weights / probability).round(9)), steps_left
                )
        return total

    @cache
    def compute_belief_value(cell, joint, steps_left):
        joint = np.array(joint)
        action_values = [-10 * joint @ switch_states.sum(axis=1)]
        for move in np.flatnonzero(model.floor_plan.move_mask[cell]) if steps_left else ():
            outcomes = zip(grid.next_cells[cell, move], grid.outcome_probabilities, strict=True)
            action_values.append(
                sum(
                    p * compute_observation_value(next_cell, joint, steps_left - 1)
                    for next_cell, p in outcomes
                    if p
                )
            )
        if steps_left and (switch := grid.switch_indices[cell]) >= 0:
            flipped = joint[np.arange(len(switch_states)) ^ len(switch_states) >> switch + 1]
            success_value = joint @ (
                20 * switch_states[:, switch] - 10
            ) + compute_observation_value(cell, flipped, steps_left - 1)
            failure_value = compute_observation_value(cell, joint, steps_left - 1)
            action_values.append(
                success_value + grid.flip_failure * (failure_value - success_value)
            )
        return max(action_values) - 0.1

    return compute_belief_value(
        model.floor_plan.start_cell, (1 / len(switch_states),) * len(switch_states), horizon
    )


def test_household_bounds_enclose_expectimax_value():
    model = make_home_model(plan=["*.S*"], slip=0, stall=0, flip_failure=0.01, sensor_range=2)
    search = BeliefSearch(
        SwitchesBeliefModel(model), np.array([model.floor_plan.start_cell, 0.5, 0.5])
    )
    gaps = assert_bounds_tighten(search, compute_exact_value(model, 8), (1, 5, 20, 100))
    assert gaps[-1] < gaps[0] / 10


def test_follow_keeps_only_subtree():
    problem = make_tiger()
    search = BeliefSearch(problem, problem.start)
    search.search(300)
    initial_node_count = search.node_count
    assert not search.follow(0, 7)
    assert search.follow(0, 1)
    assert 100 < search.node_count < initial_node_count
    np.testing.assert_allclose(search.belief[1], [0.15, 0.85])
    # A new search from the same belief expands the same nodes in the same order.
    fresh_search = BeliefSearch(problem, search.belief)
    fresh_search.search((search.node_count - 1) // 6 + 50)
    search.search(50)
    assert search.bounds == pytest.approx(fresh_search.bounds)


def test_search_validates_belief_and_budget():
    assert BeliefSearch(make_tiger(), [1, 0]).search(5) == 2
    for belief in ([5, 5], [-1, 2], [0.2, 0.2, 0.6]):
        with pytest.raises(InputError, match="a probability for each of 2 states"):
            BeliefSearch(make_tiger(), belief).search(5)
    with pytest.raises(InputError, match="needs a budget"):
        BeliefSearch(make_tiger(), [1, 0]).search()


def test_zero_time_budget_returns_action():
    problem = make_tiger()
    search = BeliefSearch(problem, problem.start)
    assert search.search(seconds=0) == 0
    assert search.node_count == 7


def test_rock_sample_return_within_bounds():
    model, sensing = make_rock_sample(3, [(0, 0), (1, 2)], half_efficiency=2)
    problem = FinitePOMDP(model, sensing)
    rng = np.random.default_rng(0)
    root_search = BeliefSearch(problem, problem.start)
    root_search.search(2000)
    returns = [
        run_episode(model, sensing, BeliefSearch(problem, problem.start), state, rng, 20)
        for state in problem.start[0].repeat(60)
    ]
    assert root_search.bounds[0] - 0.4 < np.mean(returns) < root_search.bounds[1] + 0.4
    assert root_search.bounds[0] > 10 * 0.95**2 + 5  # Exiting immediately returns the first term.


@pytest.mark.parametrize(
    ("gamma", "sensing", "message"),
    [
        (0.9, np.ones((2, 2)), "shape"),
        (0.9, np.ones((1, 2, 2)), "sum to 1"),
        (1, np.ones((1, 2, 1)), "below 1"),
    ],
)
def test_invalid_pomdp_is_rejected(gamma, sensing, message):
    with pytest.raises(InputError, match=message):
        FinitePOMDP(finite_model([np.eye(2)], np.ones((2, 1)), gamma), sensing)


@pytest.mark.parametrize("slip", [0, 0.3])
def test_household_mdp_values_match_solver(slip):
    model = make_home_model(plan="random", plan_size=(7, 11), switches=4, observed=True, slip=slip)
    values = SubsetValueTable.for_observed_task(model).table.ravel()
    np.testing.assert_allclose(values, solve_model(model.process, 1.0).values, atol=1e-4)


def test_distant_switch_is_left_on():
    model = make_home_model(plan=["S" + "." * 98 + "*"], slip=0.4, stall=0.4)
    assert SubsetValueTable.for_observed_task(model).table[
        model.floor_plan.start_cell, 1
    ] == pytest.approx(-10.1)
    assert SubsetValueTable.for_shortest_tour(model).table[
        model.floor_plan.start_cell, 1
    ] == pytest.approx(-0.1 - 9.9 / 0.2)


def test_tour_matches_brute_force():
    model = make_home_model(plan="random", switches=6, slip=0, stall=0)
    floor_plan = model.floor_plan
    tours = SubsetValueTable.for_shortest_tour(model)

    def compute_tour_length(order):
        return floor_plan.switch_distances[
            [floor_plan.start_cell, *floor_plan.switch_cells[list(order[:-1])]], order
        ].sum()

    shortest = min(map(compute_tour_length, itertools.permutations(range(6))))
    assert compute_tour_length(tours.get_visit_order(floor_plan.start_cell, 63)) == shortest
    assert tours.table[floor_plan.start_cell, 63] == pytest.approx(-0.1 * (shortest + 1))
