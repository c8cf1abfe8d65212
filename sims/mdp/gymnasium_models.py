"""Extract a model from a Gymnasium environment's transition table `P` or settable `state`."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.mdp.dynamics import Dynamics
from simyard.sims.mdp.finite import FiniteModel
from simyard.sims.mdp.grid_layout import GridLayout
from simyard.sims.mdp.tabulation import build_from_outcomes
from simyard.sims.vector.env_batch import EnvSource

_TRANSPARENT_WRAPPERS = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
)
_DEFAULT_MAX_EPISODE_STEPS = 10_000
_PROBE_STEPS = 2000
_PROBE_EPISODE_STEPS = 50


def is_toy_text(env: Any) -> bool:
    return env is not None and type(env.unwrapped).__module__.startswith("gymnasium.envs.toy_text")


def extract_model(env: Any, source: EnvSource) -> FiniteModel | Dynamics | str:
    """Return the transition model of `env`, or a clause that explains why it has none."""
    if env is None:
        return "exists only as a vector environment"
    for wrapper in _iter_wrappers(env):
        if type(wrapper) not in _TRANSPARENT_WRAPPERS:
            return f"is wrapped in {type(wrapper).__name__}, which its model would omit"
    unwrapped = env.unwrapped
    spaces = unwrapped.observation_space, unwrapped.action_space
    if hasattr(unwrapped, "P") and all(
        isinstance(space, Discrete) and not space.start for space in spaces
    ):
        if getattr(unwrapped, "fickle_passenger", False):
            return "has fickle_passenger enabled, which its table P omits"
        limits = [
            wrapper._max_episode_steps
            for wrapper in _iter_wrappers(env)
            if type(wrapper) is wrappers.TimeLimit
        ]
        return _build_finite_model(unwrapped, min(limits, default=_DEFAULT_MAX_EPISODE_STEPS))
    if isinstance(spaces[0], Box) and len(spaces[0].shape) == 1 and _has_settable_state(unwrapped):
        return GymnasiumDynamics(source, spaces[0])
    return (
        "has neither a table P, nor a `state` that equals its observation and determines its "
        "next step"
    )


class GymnasiumDynamics(Dynamics):
    """Dynamics that set `env.state` and step, as for CartPole. As slow as the environment."""

    def __init__(self, source: EnvSource, space: Box) -> None:
        self._source = source
        self.low = space.low.astype(float)
        self.high = space.high.astype(float)

    def step(self, states: Any, actions: Any, xp: Any = np) -> tuple[Any, Any, Any]:
        transitions = [
            _step_from_state(self._env, *pair) for pair in zip(states, actions, strict=True)
        ]
        next_states, rewards, terminated = zip(*transitions, strict=True)
        return np.array(next_states, float), np.array(rewards, float), np.array(terminated, bool)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_env"}

    @cached_property
    def _env(self) -> Any:
        batch: Any = self._source.make_envs(self._source.shard_size or 1)
        batch.envs[0].reset(seed=0)
        return batch.envs[0].unwrapped


def _iter_wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _step_from_state(env: Any, state: Array, action: Any) -> tuple[Array, float, bool]:
    env.state = np.array(state, float)
    observation, reward, terminated, _, _ = env.step(action)
    transition = np.array(observation), reward, terminated
    if terminated:  # CartPole keeps termination state until it is reset.
        env.reset()
    return transition


def _has_settable_state(env: Any) -> bool:
    """Return whether recorded transitions reproduce from `env.state` alone, in reverse order.

    Many steps are needed to detect an internal step counter or rare noise.
    """
    env.action_space.seed(0)
    transitions = list[Any]()
    terminated = True
    for step in range(_PROBE_STEPS):
        if terminated or step % _PROBE_EPISODE_STEPS == 0:
            observation = env.reset(seed=step)[0]
        state = np.array(getattr(env, "state", 0))
        action = env.action_space.sample()
        if state.shape != np.shape(observation) or not np.allclose(state, observation):
            return False
        observation, reward, terminated, _, _ = env.step(action)
        transitions.append((state, action, [*observation, reward, terminated]))
    env.reset()
    replayed = [
        np.hstack(_step_from_state(env, state, action)) for state, action, _ in transitions[::-1]
    ]
    return np.allclose(replayed, [transition[2] for transition in transitions[::-1]], atol=1e-6)


def _build_finite_model(env: Any, max_episode_steps: int) -> FiniteModel:
    states = range(env.observation_space.n)
    actions = range(env.action_space.n)
    outcomes = []
    for state, action in ((state, action) for state in states for action in actions):
        try:
            outcomes += [
                (state, action, next_state, probability, reward, terminated)
                for probability, next_state, reward, terminated in env.P[state][action]
            ]
        except LookupError, TypeError, ValueError:
            raise InputError(
                f"P[{state}][{action}] must be a list of "
                "(probability, next state, reward, terminated)."
            ) from None
    starts = getattr(env, "initial_state_distrib", None)
    groups = [[np.array(column) for column in zip(*outcomes, strict=True)]]
    return build_from_outcomes(
        states,
        actions,
        groups,
        start_weights=starts,
        max_episode_steps=max_episode_steps,
        grid_layout=_get_grid_layout(env),
    )


def _get_grid_layout(env: Any) -> GridLayout | None:
    class_name = type(env).__name__
    if class_name == "FrozenLakeEnv":
        symbols = np.char.replace(env.desc.astype(str), "H", "X")
        directions = [(-1, 0), (0, 1), (1, 0), (0, -1)]
    elif class_name == "CliffWalkingEnv":
        symbols = np.array([list("." * 12)] * 3 + [list(f"S{'C' * 10}G")])
        directions = [(0, -1), (1, 0), (0, 1), (-1, 0)]
    else:
        return None
    markers: Mapping[Any, str] = {
        cell[::-1]: str(symbol) for cell, symbol in np.ndenumerate(symbols) if symbol in "SGXC"
    }
    return GridLayout(np.argwhere(symbols)[:, ::-1], np.array(directions), markers)
