"""The controllers, agents and training presets of the classic tasks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from simyard.sims.presets import Preset, make_preset
from simyard.sims.task_spec import DEEP_RL_ALGORITHMS, MODEL_BASED_PLANNERS, SOLVER_AGENT, TaskSpec

_SAMPLE_BASED_ALGORITHMS = "q-learning", "sarsa", "actor-critic", "monte-carlo", "fitted-q", "lspi"
_DYNAMIC_PROGRAMMING_ALGORITHMS = (
    "value-iteration",
    "q-iteration",
    "policy-iteration",
    "modified-policy-iteration",
)

_BANDIT_EXPLORATION: dict[str, Any] = {"epsilon": 0.1, "exploration_schedule": "constant"}

# The best throw's action gap is only 2%, which takes many samples to resolve.
_PAPER_TOSS_PRESETS = (
    make_preset("q-learning", {}, 10**8, rate_schedule="average", epsilon=0.2),
    make_preset("sarsa", {}, 10**8, rate_schedule="visits", exploration_end=0.02),
    make_preset("actor-critic", {}, 2_000_000),
)
# The path away from the cliff has the higher return only while epsilon stays above 0.
_CLIFF_PRESETS = tuple(
    make_preset(name, {}, epsilon=0.1, exploration_schedule="constant")
    for name in ("q-learning", "sarsa")
)
_BANDIT_PRESETS = (
    make_preset("average", {}, **_BANDIT_EXPLORATION, rate_schedule="average"),
    make_preset(
        "constant-step", {}, **_BANDIT_EXPLORATION, rate_schedule="constant", learning_rate=0.1
    ),
)
_PENDULUM_PRESETS = (
    make_preset("fuzzy-q-iteration", {}, levels=21),
    make_preset("optimistic", {}, hold=10),
    make_preset("optimistic-continuous", {}, hold=10),
)
_DC_MOTOR_PRESETS = (
    make_preset("fuzzy-q-iteration", {}, levels=41),
    make_preset("optimistic", {}, levels=9, hold=3),
)
_TWO_LINK_PRESETS = (make_preset("optimistic", {}, hold=2),)


def _make_finite_task(
    world: str,
    gym_id: str,
    summary: str,
    planners: Sequence[str] = (),
    presets: Sequence[Preset] = (),
) -> TaskSpec:
    agents = {"value-iteration": SOLVER_AGENT} | {
        name: MODEL_BASED_PLANNERS[name] for name in planners
    }
    return TaskSpec(
        world=world,
        gym_id=gym_id,
        summary=summary,
        agents=agents,
        default_algorithm="q-learning",
        suggested_algorithms=(
            *_SAMPLE_BASED_ALGORITHMS,
            *_DYNAMIC_PROGRAMMING_ALGORITHMS,
            "ppo",
            "dqn",
        ),
        presets=presets,
        is_schematic=True,
    )


def _make_continuous_task(
    world: str, gym_id: str, summary: str, presets: Sequence[Preset]
) -> TaskSpec:
    task = _make_finite_task(world, gym_id, summary, presets=presets)
    return replace(
        task,
        agents={"fuzzy-q-iteration": SOLVER_AGENT, **MODEL_BASED_PLANNERS},
        default_algorithm="fuzzy-q-iteration",
        suggested_algorithms=(
            *_SAMPLE_BASED_ALGORITHMS,
            "hdp",
            "adhdp",
            "dhp",
            "gdhp",
            *DEEP_RL_ALGORITHMS,
        ),
    )


TASKS = {
    "cleaning-robot": _make_finite_task(
        world="simyard.sims.classic.chains:CleaningRobot",
        gym_id="simyard/CleaningRobot-v0",
        summary="A robot in a corridor goes for a can or its charger",
        planners=("optimistic",),
    ),
    "machine-replacement": _make_finite_task(
        world="simyard.sims.classic.chains:MachineReplacement",
        gym_id="simyard/MachineReplacement-v0",
        summary="Keep a wearing machine, or replace it",
        planners=("optimistic",),
    ),
    "paper-toss": _make_finite_task(
        world="simyard.sims.classic.paper_toss:PaperToss",
        gym_id="simyard/PaperToss-v0",
        summary="Walk about a room, and throw at a bin",
        presets=_PAPER_TOSS_PRESETS,
    ),
    "gridworld": _make_finite_task(
        world="simyard.sims.classic.gridworld:Gridworld",
        gym_id="simyard/Gridworld-v0",
        summary="Reach the goal of a map that you type",
    ),
    "cliff": _make_finite_task(
        world="simyard.sims.classic.gridworld:Cliff",
        gym_id="simyard/Cliff-v0",
        summary="Walk along a cliff, where SARSA and Q-learning part ways",
        presets=_CLIFF_PRESETS,
    ),
    "bandit": replace(
        _make_finite_task(
            world="simyard.sims.classic.bandit:Bandit",
            gym_id="simyard/Bandit-v0",
            summary="Find the best arm while pulling, as the arms drift or not",
            presets=_BANDIT_PRESETS,
        ),
        agents=dict.fromkeys(
            ("average", "constant-step"),
            "simyard.controllers.learning.td.bandit_agent:BanditLearner",
        ),
        video_episodes=1,
    ),
    "pendulum": _make_continuous_task(
        world="simyard.sims.classic.regulation:Pendulum",
        gym_id="simyard/Pendulum-v0",
        summary="Swing a pendulum up with a weak motor",
        presets=_PENDULUM_PRESETS,
    ),
    "dc-motor": _make_continuous_task(
        world="simyard.sims.classic.regulation:DCMotor",
        gym_id="simyard/DCMotor-v0",
        summary="Turn a motor to 0: linear and quadratic, within limits",
        presets=_DC_MOTOR_PRESETS,
    ),
    "two-link": _make_continuous_task(
        world="simyard.sims.classic.regulation:TwoLink",
        gym_id="simyard/TwoLink-v0",
        summary="Bring a two-link arm in PyBullet to rest, straight",
        presets=_TWO_LINK_PRESETS,
    ),
}
