"""Tests of the elevator simulation, using passenger records and car traces."""

import math

import gymnasium
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

from simyard.services import InputError, evaluate
from simyard.sims.elevators.observations.privileged import PRIVILEGED
from simyard.sims.elevators.simulation.drive import Drive
from simyard.sims.elevators.simulation.state import Command
from simyard.sims.elevators.simulation.traffic import sample_transfer_times

ENV_ID = "simyard/Elevators-v0"


def run_episode(seed=0, policy=None, **settings):
    """Return the replay, the rewards, the step durations and the final info of one episode."""
    envs = gymnasium.make_vec(ENV_ID, 1, **{"view": "full", **settings})
    envs.world.enable_rendering()
    rng = np.random.default_rng(seed)
    steps = []
    observation, info = envs.reset(seed=seed)
    while "final_info" not in info:
        allowed = np.flatnonzero(observation["action_mask"][0])
        observation, reward, _, truncated, info = envs.step([(policy or rng.choice)(allowed)])
        assert not truncated[0]
        steps.append((reward[0], info.get("final_info", info)["duration"][0]))
        assert len(steps) < 200_000
    return envs.world.replay(0), *np.transpose(steps), info["final_info"]


def write_passenger_list(directory, *segments):
    path = directory / "people.csv"
    path.write_text(
        "time,origin,destination\n" + "\n".join(",".join(map(str, row)) for row in segments)
    )
    return str(path)


building_strategy = st.fixed_dictionaries(
    {
        "floors": st.integers(3, 14),
        "cars": st.integers(1, 5),
        "capacity": st.sampled_from([1, 3, 20]),
        "rules": st.sampled_from(["paper", "free", "destination"]),
        "traffic": st.sampled_from(["down-peak-up4", "up-peak", "lunch", "interfloor"]),
        "group": st.sampled_from([1, 3]),
        "jerk": st.sampled_from([None, 0.8]),
        "speed": st.sampled_from([1, 6]),
        "door_open": st.sampled_from([0, 2]),
        "turn": st.sampled_from([0, 1]),
        "minutes": st.just(4),
        "patience": st.just(60),
    }
)


@given(building_strategy, st.integers(0, 1000))
def test_passenger_records_match_car_traces(building, seed):
    replay, _, durations, info = run_episode(seed, **building)
    passengers = replay.passengers
    trace = replay.trace
    model = replay.model
    assert info["passengers"][0] == len(passengers) > 0
    assert (durations >= 0).all()
    assert (passengers["arrival_time"] <= passengers["boarding_time"]).all()
    assert (passengers["boarding_time"] < passengers["alighting_time"]).all()
    assert np.isfinite(passengers["alighting_time"]).all()
    assert np.isin(passengers["car"], range(building["cars"])).all()
    total_distance = 0
    for car in range(building["cars"]):
        riders = passengers[passengers["car"] == car]
        segments = trace[trace["car"] == car]
        for time_field, floor_field in (
            ("boarding_time", "origin"),
            ("alighting_time", "destination"),
        ):
            np.testing.assert_allclose(
                replay.get_car_positions(car, riders[time_field]), riders[floor_field], atol=1e-6
            )
            assert (replay.get_door_openings(car, riders[time_field] + 1e-3) == 1).all()
        transfer_starts = np.concatenate([riders["boarding_time"], riders["alighting_time"]])
        order = transfer_starts.argsort()
        assert (
            np.repeat([1, -1], len(riders))[order].cumsum().max(initial=0) <= building["capacity"]
        )
        transfer_durations = np.concatenate(
            [riders["boarding_duration"], riders["alighting_duration"]]
        )[order]
        assert (np.diff(transfer_starts[order]) >= transfer_durations[:-1] - 1e-6).all(), (
            "transfers overlap"
        )

        assert (segments["start_time"][1:] >= segments["end_time"][:-1] - 1e-9).all()
        assert (segments["origin"][1:] == segments["floor"][:-1]).all()
        flights = segments[segments["origin"] != segments["floor"]]
        lengths = np.abs(model.heights[flights["floor"]] - model.heights[flights["origin"]])
        seconds = model.drive.compute_flight_time(lengths)
        np.testing.assert_allclose(flights["end_time"] - flights["start_time"], seconds)
        total_distance += lengths.sum()
        for passenger in riders:
            # A rider is never carried past their destination, or away from it.
            during_ride = (flights["start_time"] > passenger["boarding_time"]) & (
                flights["start_time"] < passenger["alighting_time"]
            )
            displacements = flights["floor"][during_ride] - flights["origin"][during_ride]
            assert np.abs(displacements).sum() == abs(
                passenger["destination"] - passenger["origin"]
            )
    assert info["distance"][0] == pytest.approx(total_distance)


@given(
    building_strategy.filter(lambda settings: settings["rules"] != "destination"),
    st.integers(0, 1000),
)
def test_boarding_order_is_fifo(building, seed):
    passengers = run_episode(seed, **building)[0].passengers
    queues = 2 * passengers["origin"] + (passengers["destination"] > passengers["origin"])
    for queue in np.unique(queues):
        assert (np.diff(passengers["boarding_time"][queues == queue]) >= 0).all()


@pytest.mark.parametrize("rules", ["paper", "free"])
@pytest.mark.parametrize("policy", [min, max], ids=["never_stops", "always_parks"])
def test_call_timeout_prevents_starvation(rules, policy):
    passengers = run_episode(0, policy, rules=rules, minutes=10, patience=60)[0].passengers
    assert (passengers["boarding_time"] - passengers["arrival_time"]).max() < 300


def test_paper_rules_forbid_parking_and_mid_shaft_reversal():
    replay = run_episode(3, minutes=30)[0]
    for car in range(4):
        segments = replay.trace[replay.trace["car"] == car]
        assert (segments["start_time"][1:] - segments["end_time"][:-1] <= 1 + 1e-9).all()
        is_flight = segments["origin"] != segments["floor"]
        assert np.isin(segments["floor"][:-1][is_flight[:-1] & is_flight[1:]], (0, 9)).all()


def test_privileged_arrival_rate_covers_whole_list(tmp_path):
    path = write_passenger_list(tmp_path, *((60 * minute, 5, 1) for minute in range(21)))
    envs = gymnasium.make_vec(ENV_ID, 1, passengers=path, cars=2, view="summary")
    (observation, info) = envs.reset(seed=0)
    observed_rates = {}
    while "final_info" not in info:
        privileged = observation["privileged"].view(PRIVILEGED)
        observed_rates[envs.world.plant.clock[0]] = privileged["arrival_rates"][0, 0]
        observation, *_, info = envs.step([observation["action_mask"][0].argmax()])
    rates_during_list = {clock: rates[0] for clock, rates in observed_rates.items() if clock < 1200}
    assert max(rates_during_list) > 1000
    assert list(rates_during_list.values()) == pytest.approx(
        [21 / 1200 * 10 / 2] * len(rates_during_list)
    )


def test_trip_times_match_paper(tmp_path):
    # The car passes the second passenger's floor, and serves it after reversing at the top.
    path = write_passenger_list(tmp_path, (0, 1, 10), (1, 7, 1))
    replay = run_episode(0, min, passengers=path, cars=1, rules="paper", patience=1)[0]
    up, down = replay.passengers
    door_seconds = 2.87
    stop_seconds = 7.19
    floor_seconds = 1.45
    assert up["boarding_time"] == pytest.approx(door_seconds)
    assert up["alighting_time"] - up["boarding_time"] == pytest.approx(
        up["boarding_duration"] + 9 * floor_seconds + stop_seconds
    )
    assert down["boarding_time"] - up["alighting_time"] == pytest.approx(
        up["alighting_duration"] + 1 + 3 * floor_seconds + stop_seconds
    )
    assert down["alighting_time"] - down["boarding_time"] == pytest.approx(
        down["boarding_duration"] + 6 * floor_seconds + stop_seconds
    )
    commit = replay.model.buildings[0]["commit_times"]
    flight = replay.model.buildings[0]["flight_times"]
    braking_seconds = flight[9, 3] - commit[9, 3]
    assert braking_seconds == pytest.approx(floor_seconds), "braking covers half a floor"


@pytest.mark.parametrize("cost", ["squared_wait", "wait", "system_time"])
@pytest.mark.parametrize("discount", [0, 1e-5, 0.01, 0.5])
def test_step_cost_matches_numerical_integration(cost, discount):
    replay, rewards, durations, _ = run_episode(
        1, cost=cost, discount=discount, minutes=3, demand=90
    )
    passengers = replay.passengers
    end_times = passengers["alighting_time" if cost == "system_time" else "boarding_time"]
    edges = replay.end_time - np.append(durations[::-1].cumsum()[::-1], 0)

    def compute_discounted_cost_rate(time, start):
        waits = (time - passengers["arrival_time"])[
            (passengers["arrival_time"] <= time) & (time < end_times)
        ]
        cost_rate = 2 * waits.sum() / 3600 if cost == "squared_wait" else len(waits) / 60
        return cost_rate * math.exp(-discount * (time - start))

    # Skip the first step, which also includes the cost before the first decision.
    for reward, start, end in zip(rewards[1:], edges[1:], edges[2:], strict=False):
        discontinuities = [t for t in (*passengers["arrival_time"], *end_times) if start < t < end]
        expected = integrate.quad(
            compute_discounted_cost_rate,
            start,
            end,
            (start,),
            points=discontinuities or None,
            limit=500,
        )[0]
        assert -reward == pytest.approx(expected, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("rules", ["paper", "free", "destination"])
@pytest.mark.parametrize("cost", ["squared_wait", "wait", "system_time"])
def test_undiscounted_return_equals_total_passenger_cost(cost, rules):
    replay, rewards, _, info = run_episode(2, cost=cost, rules=rules, discount=0, minutes=15)
    waits = replay.passengers["boarding_time"] - replay.passengers["arrival_time"]
    unit = 3600 if cost == "squared_wait" else 60
    assert -rewards.sum() * unit == pytest.approx(info[cost][0] * len(waits))
    expected = {
        "wait": waits.mean(),
        "squared_wait": np.square(waits).mean(),
        "over_60s": 100 * (waits > 60).mean(),
        "wait_p95": np.percentile(waits, 95),
        "longest_wait": waits.max(),
    }
    assert {name: info[name][0] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("floors", "capacity"), [(10, 20), (17, 12), (31, 8)])
def test_saturated_up_peak_matches_round_trip_formula(floors, capacity):
    def select_command(allowed):
        return Command.BOARD_UP if Command.BOARD_UP in allowed else allowed[allowed < 2].max()

    settings = {"traffic": "up-peak", "mix": [1, 0, 0], "demand": 40, "turn": 0, "cars": 1}
    passengers = run_episode(0, select_command, floors=floors, capacity=capacity, **settings)[
        0
    ].passengers
    round_trip_times = np.diff(passengers["boarding_time"][::capacity])[2:]
    n = floors - 1
    p = capacity
    stops = n * (1 - (1 - 1 / n) ** p)
    highest = n - sum((i / n) ** p for i in range(1, n))
    assert len(round_trip_times) > 100
    assert round_trip_times.mean() == pytest.approx(
        2 * highest * 1.45 + (stops + 1) * 7.19 + 2 * p, rel=0.01
    )


def test_default_traffic_matches_paper():
    model = run_episode(minutes=1)[0].model
    traffic = type(model)(model.settings.model_copy(update={"minutes": 60})).traffic
    rng = np.random.default_rng(0)
    arrival, origin, destination = np.hstack([traffic.sample_trips(rng) for _ in range(300)])
    counts = np.histogram(arrival[destination == 0], 12, (0, 3600))[0] / 300 / 9
    np.testing.assert_allclose(counts, [1, 2, 4, 4, 18, 12, 8, 7, 18, 5, 3, 2], rtol=0.06)
    assert (destination > 0).sum() / (destination == 0).sum() == pytest.approx(0.05, rel=0.05)
    assert origin.min() == 1
    assert (origin != destination).all()


def test_steady_traffic_matches_demand_mix_and_population():
    settings = {"floors": 4, "population": [100, 0, 300], "demand": 10, "minutes": 600, "group": 2}
    traffic = gymnasium.make_vec(ENV_ID, 1, traffic="lunch", **settings).world.model.traffic
    rng = np.random.default_rng(0)
    _, origin, destination = np.hstack([traffic.sample_trips(rng) for _ in range(20)])
    assert len(origin) / 20 == pytest.approx(0.1 * 400 * 120, rel=0.02)
    assert (origin == 0).mean() == pytest.approx(0.45, abs=0.01)
    assert (destination == 0).mean() == pytest.approx(0.45, abs=0.01)
    assert (destination[origin == 0] == 3).mean() == pytest.approx(0.75, abs=0.015)
    assert 2 not in origin
    assert 2 not in destination


def test_transfer_time_distribution():
    erlang = stats.erlang(20, scale=1 / 20)
    times = sample_transfer_times(np.random.default_rng(0), 5000)
    assert stats.kstest(times, lambda x: 1 - erlang.sf(x) / erlang.sf(0.6)).pvalue > 0.01


drive_strategy = st.builds(Drive, st.floats(0.5, 10), st.floats(0.3, 2), st.floats(0.3, 5))


@given(drive_strategy, st.floats(1, 200))
def test_flight_respects_kinematic_limits(drive, distance):
    times, step = np.linspace(-1, drive.compute_flight_time(distance) + 1, 2000, retstep=True)
    path = drive.compute_position(distance, times)
    assert path[0] == pytest.approx(0)
    assert path[-1] == pytest.approx(distance)
    for order, limit in enumerate((drive.speed, drive.acceleration, drive.jerk), 1):
        assert np.abs(np.diff(path, order)).max() / step**order <= limit * 1.001


@pytest.mark.parametrize("distance", [0.5, 3, 8, 40])
@pytest.mark.parametrize("drive", [Drive(2.5, 1, 1.5), Drive(1, 2, 1), Drive(6, 1, 4)])
def test_flight_is_time_optimal(drive, distance):
    """A linear program finds the maximum distance of any jerk sequence of the same duration."""
    step_count = 200
    step = drive.compute_flight_time(distance) / step_count
    acceleration = np.tri(step_count) * step
    speed = acceleration @ acceleration
    limits = np.tile(np.repeat([drive.speed, drive.acceleration], step_count), 2)
    constraints = np.vstack([speed, acceleration, -speed, -acceleration])
    terminal_constraints = [speed[-1], acceleration[-1]]
    bounds = (-drive.jerk, drive.jerk)
    solution = optimize.linprog(
        -step * speed.sum(axis=0), constraints, limits, terminal_constraints, [0, 0], bounds
    )
    assert -solution.fun == pytest.approx(distance, rel=0.005)


@given(drive_strategy, st.floats(1, 60))
@example(Drive(0.5, 1.0, 0.5), 1.0)
def test_flight_profiles_diverge_at_commit_time(drive, distance):
    times = drive.compute_commit_time(distance) + np.array([0, 0.3])
    difference = drive.compute_position(500.0, times) - drive.compute_position(distance, times)
    assert abs(difference[0]) < 1e-9 < difference[1]


def test_largest_building():
    settings = {"floors": 100, "cars": 16, "traffic": "lunch", "minutes": 2, "speed": 8}
    settings = {f"task.{key}": value for key, value in settings.items()}
    metrics = evaluate("elevators", "eta", episodes=1, settings=settings)["metrics"]
    assert 0 < metrics["wait"]["mean"] < metrics["system_time"]["mean"] < 1000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"floors": 101}, "floors"),
        ({"cars": 17}, "cars"),
        ({"floor_height": [4, 3]}, "has 2 numbers"),
        ({"population": 0}, "task.population is 0"),
        ({"population": 100_000}, "passengers in an episode"),
        ({"mix": [1, 1, 1]}, "steady"),
        ({"floors": 2, "traffic": "interfloor"}, "two floors above the lobby"),
        ({"clip": [5, 2]}, "ends before it starts"),
        ({"traffic": "rush"}, "lunch"),
    ],
)
def test_invalid_setting_error_message(settings, message):
    with pytest.raises(InputError, match=message):
        gymnasium.make(ENV_ID, **settings)
