"""A multi-armed bandit with Gaussian rewards, whose means may follow a random walk."""

import numpy as np
from gymnasium.spaces import Discrete
from pydantic import Field

from simyard.sims.common.arrays import Array, validate_discrete_actions
from simyard.sims.jit.rng import create_streams, sample_normal_batch, seed_streams
from simyard.sims.mdp.tabulation import build_from_outcomes
from simyard.sims.world import Model, Outcome, TaskSettings, World


class BanditSettings(TaskSettings):
    means: tuple[float, ...] = Field(
        (0.2, -0.8, 1.5, 0.4, 1.2, -1.5, -0.2, -1.0, 0.8, -0.5), min_length=2, max_length=10_000
    )
    """Mean reward of each arm at the start of an episode."""
    noise: float = Field(1.0, ge=0)
    """Standard deviation of a reward."""
    drift: float = Field(0.0, ge=0)
    """Standard deviation of the random-walk step that each mean takes after each pull."""
    episode_steps: int | None = Field(None, ge=1, le=10**7)
    """Pulls per episode. Default: 1,000, or 10,000 with drift."""

    @property
    def max_episode_steps(self) -> int:
        return self.episode_steps or (10_000 if self.drift else 1000)


class BanditModel(Model[BanditSettings]):
    gamma = 0.0

    def __init__(self, settings: BanditSettings) -> None:
        super().__init__(settings)
        arms = range(len(settings.means))
        if not settings.drift:
            self.process = build_from_outcomes(
                [0],
                arms,
                [(0, arms, 0, 1, settings.means, 0)],
                gamma=self.gamma,
                max_episode_steps=settings.max_episode_steps,
                reward_noise_std=settings.noise,
            )


class Bandit(World[BanditModel, BanditSettings]):
    settings_class = BanditSettings
    model_class = BanditModel
    metrics = ("best_arm",)
    period = 0.02

    def __init__(self, num_envs: int, model: BanditModel) -> None:
        super().__init__(num_envs, model)
        self.observation_space = Discrete(1)
        self.action_space = Discrete(len(self.settings.means))
        self._means = np.zeros((num_envs, len(self.settings.means)))
        self._step_counts, self._best_arm_counts, self._selected_arms = np.zeros((3, num_envs), int)
        self._rng_streams = create_streams(num_envs)

    def begin(self, indices: Array) -> None:
        self._means[indices] = self.settings.means
        self._step_counts[indices] = self._best_arm_counts[indices] = 0
        seed_streams(self._rng_streams, indices, self.generators)

    def apply(self, actions: Array) -> None:
        self._selected_arms = validate_discrete_actions(actions, self._means.shape[1])

    def conclude(self) -> Outcome:
        settings = self.settings
        env_indices = np.arange(self.count)
        means = self._means[env_indices, self._selected_arms]
        self._best_arm_counts += means == self._means.max(axis=1)
        self._step_counts += 1
        noise = sample_normal_batch(
            self._rng_streams, env_indices, 1 + len(settings.means) if settings.drift else 1
        )
        if settings.drift:
            self._means += settings.drift * noise[:, 1:]
        truncated = self._step_counts >= settings.max_episode_steps
        info = {"best_arm": self._best_arm_counts / self._step_counts}
        return Outcome(
            means + settings.noise * noise[:, 0], np.zeros_like(truncated), truncated, info
        )

    def observe(self) -> Array:
        return np.zeros(self.count, int)

    def draw(self, index: int, window: bool) -> Array:
        from simyard.sims.classic.renderer import render_bandit

        step_count = self._step_counts[index]
        best_arm_rate = self._best_arm_counts[index] / max(step_count, 1)
        caption = f"pull {step_count}   best arm (green) chosen {best_arm_rate:.0%}"
        selected_arm = self._selected_arms[index] if step_count else None
        return render_bandit(self._means[index], selected_arm, caption)
