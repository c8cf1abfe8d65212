"""A vectorized environment that samples from a finite model."""

from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary
from pydantic import Field

from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.common.keys import ACTION_MASK_KEY
from simyard.sims.jit.kernels import jit_kernel
from simyard.sims.jit.rng import create_streams, sample_normal_batch, sample_uniform, seed_streams
from simyard.sims.mdp.finite import FiniteModel, Termination, TransitionTable, sample_transition
from simyard.sims.world import Model, Outcome, TaskSettings, World


class FiniteSettings(TaskSettings):
    episode_steps: int | None = Field(None, ge=1, le=10**7)
    """Steps after which an episode is truncated. Default: the task's limit."""

    def build_finite_model(self) -> FiniteModel:
        raise NotImplementedError


class FiniteTaskModel(Model[FiniteSettings]):
    process: FiniteModel

    def __init__(self, settings: FiniteSettings, mdp: FiniteModel | None = None) -> None:
        super().__init__(settings)
        self.process = (mdp or settings.build_finite_model()).with_max_episode_steps(
            settings.episode_steps
        )
        self.gamma = self.process.gamma


class FiniteWorld(World[FiniteTaskModel, FiniteSettings]):
    settings_class: ClassVar[type[FiniteSettings]] = FiniteSettings
    model_class: ClassVar[type[FiniteTaskModel]] = FiniteTaskModel
    period = 0.25

    def __init__(self, num_envs: int, model: FiniteTaskModel) -> None:
        super().__init__(num_envs, model)
        self._mdp = mdp = model.process
        self.action_space = Discrete(len(mdp.actions))
        self.observation_space = mdp.observation_space
        if mdp.action_mask is not None:
            mask = MultiBinary(len(mdp.actions))
            self.observation_space = Dict(
                {"observation": mdp.observation_space, ACTION_MASK_KEY: mask}
            )
        is_discounted = mdp.gamma is not None and 0 < mdp.gamma < 1
        self.metrics = ("discounted_return",) if is_discounted else ()
        self._reports_success = bool((mdp.table.terminations == Termination.SUCCESS).any())
        self._initial_cdf = mdp.initial_distribution.cumsum()
        self._states, self._step_counts, self._actions, self._terminations = np.zeros(
            (4, num_envs), int
        )
        self._rewards, self._returns, self._discounted_returns = np.zeros((3, num_envs))
        self._rng_streams = create_streams(num_envs)
        self._trajectories: list[list[int]] = []

    def begin(self, indices: Array) -> None:
        seed_streams(self._rng_streams, indices, self.generators)
        _sample_initial_states(self._initial_cdf, indices, self._rng_streams, self._states)
        self._step_counts[indices] = self._returns[indices] = self._discounted_returns[indices] = 0
        for index in indices if self._trajectories else ():
            self._trajectories[index] = [self._states[index]]

    def apply(self, actions: Array) -> None:
        mdp = self._mdp
        self._actions = actions = validate_discrete_actions(actions, len(mdp.actions))
        if (
            mdp.action_mask is not None
            and not (is_allowed := mdp.action_mask[self._states, actions]).all()
        ):
            row = (self._states * len(mdp.actions) + actions)[~is_allowed][0]
            raise ValueError(f"{mdp.describe_row(row)} is forbidden")
        _step_envs(
            mdp.table, self._states, actions, self._rng_streams, self._rewards, self._terminations
        )
        if mdp.reward_noise_std:
            self._rewards += (
                mdp.reward_noise_std
                * sample_normal_batch(self._rng_streams, np.arange(self.count))[:, 0]
            )
        for trajectory, state in zip(self._trajectories, self._states, strict=False):
            trajectory.append(state)

    def conclude(self) -> Outcome:
        mdp = self._mdp
        self._discounted_returns += self._rewards * (mdp.gamma or 0) ** (
            self._step_counts + mdp.reward_delay
        )
        self._returns += self._rewards
        self._step_counts += 1
        terminated = self._terminations != Termination.NONE
        info = dict.fromkeys(self.metrics, self._discounted_returns)
        if self._reports_success:
            info["success"] = self._terminations == Termination.SUCCESS
        return Outcome(
            self._rewards,
            terminated,
            ~terminated & (self._step_counts >= mdp.max_episode_steps),
            info,
        )

    def observe(self) -> Any:
        return self._mdp.get_observations(self._states)


class GridLayoutWorld(FiniteWorld):
    """A finite world that can be rendered, because its model has a `grid_layout`."""

    def enable_rendering(self) -> None:
        self._trajectories = [[] for _ in range(self.count)]

    def draw(self, index: int, window: bool) -> Array:
        from simyard.sims.mdp.renderer import render_grid

        mdp = self._mdp
        step_count = self._step_counts[index]
        assert mdp.grid_layout
        action = self._actions[index] if step_count else None
        action_text = "" if action is None else f"   action {mdp.actions[action]}"
        caption = f"step {step_count}{action_text}   return {self._returns[index]:.4g}"
        return render_grid(mdp.grid_layout, self._trajectories[index], action, caption)


@jit_kernel
def _sample_initial_states(
    initial_cdf: Array, indices: Array, rng_streams: Array, states: Array
) -> None:
    for index in indices:
        states[index] = np.searchsorted(
            initial_cdf, initial_cdf[-1] * sample_uniform(rng_streams[index]), "right"
        )


@jit_kernel
def _step_envs(
    table: TransitionTable,
    states: Array,
    actions: Array,
    rng_streams: Array,
    rewards: Array,
    terminations: Array,
) -> None:
    for index in range(len(states)):
        transition = sample_transition(
            table, states[index], actions[index], sample_uniform(rng_streams[index])
        )
        states[index], rewards[index], terminations[index] = transition
