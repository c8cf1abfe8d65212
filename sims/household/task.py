"""The `switches` task: rewards, termination and the belief filter, over either plant."""

from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.household.floor_plan import Command
from simyard.sims.household.grid_plant import GridPlant
from simyard.sims.household.model import SwitchesModel
from simyard.sims.household.observations import ObservationBuilder
from simyard.sims.household.sensor import UNINFORMATIVE_ACCURACY, compute_posterior
from simyard.sims.household.settings import SwitchesSettings
from simyard.sims.household.state import COMMAND_COST, SWITCH_REWARD, CommandStatus
from simyard.sims.jit.kernels import jit_inline, jit_kernel
from simyard.sims.jit.rng import sample_uniform, seed_streams
from simyard.sims.world import Outcome, World

if TYPE_CHECKING:
    from simyard.sims.household.rendering.recording import EpisodeRecording
    from simyard.sims.household.simulation.plant import SwitchesPhysicsPlant

type SwitchesPlant = GridPlant | SwitchesPhysicsPlant


class Switches(World[SwitchesModel, SwitchesSettings, SwitchesPlant]):
    settings_class = SwitchesSettings
    model_class = SwitchesModel
    metrics = ("wrong_flips", "time", "distance", "collisions", "collided")
    units = MappingProxyType({"place": "row and column", "belief": "probability of being on"})
    period = 2.0

    def __init__(self, num_envs: int, model: SwitchesModel) -> None:
        super().__init__(num_envs, model)
        if model.settings.uses_physics:
            from simyard.sims.household.simulation.plant import SwitchesPhysicsPlant

            self.plant = SwitchesPhysicsPlant(num_envs, model)
        else:
            self.plant = GridPlant(num_envs, model)
        self._states = self.plant.states
        self._observation_builder = ObservationBuilder(num_envs, model)
        self._beliefs = np.zeros((num_envs, model.switch_count))
        self._all_indices = np.arange(num_envs)
        self._sensor_arrays = (
            model.grid.sensor_accuracy,
            self._states,
            self._beliefs,
            self._observation_builder.buffers.readings,
        )
        self._rewards = np.zeros(num_envs)
        self._durations = np.zeros(num_envs)
        self._terminated = np.zeros(num_envs, bool)
        self.observation_space = self._observation_builder.observation_space
        has_hidden_switches = not model.settings.observed and not model.settings.is_tabular
        self.privileged = ("switches",) if has_hidden_switches else ()
        self._recordings: list[EpisodeRecording] = []
        self._latest_recordings: dict[int, EpisodeRecording] = {}

    def begin(self, indices: Array) -> None:
        self._states[indices] = 0
        seed_streams(self._states, indices, self.generators)
        _reset_envs(
            *self._sensor_arrays, indices, self.model.floor_plan.start_cell, self.settings.left_on
        )
        self._observation_builder.update_buffers(self._states, self._beliefs, indices)
        if not isinstance(self.plant, GridPlant):
            self.plant.reset_state(indices, self.generators)
        for index in indices.tolist() if self._recordings else ():
            self._recordings[index] = self._recordings[index].make_empty()
            self._record_step(index)

    def conclude(self) -> Outcome:
        states = self._states
        _finish_step(
            *self._sensor_arrays,
            self.model.max_episode_steps,
            self._rewards,
            self._durations,
            self._terminated,
        )
        self._observation_builder.update_buffers(states, self._beliefs, self._all_indices)
        for index, recording in enumerate(self._recordings):
            self._record_step(index)
            self._latest_recordings[index] = recording
        info = {"duration": self._durations}
        if self._terminated.any():
            info |= {
                "wrong_flips": states["wrong_flip_count"],
                "time": states["clock"],
                "distance": states["distance_traveled"],
                "collisions": states["collision_count"],
                "collided": states["collision_count"] > 0,
                "success": states["switch_bits"] == 0,
            }
        return Outcome(self._rewards, self._terminated, np.zeros_like(self._terminated), info)

    def observe(self) -> Any:
        return self._observation_builder.get_observations()

    def upstream(self) -> list[str]:
        return [
            "The belief filter of sims/household/sensor.py, and the floor plan features of "
            "sims/household/observations.py.",
        ]

    def enable_rendering(self) -> None:
        from simyard.sims.household.rendering.recording import EpisodeRecording

        self._recordings = [EpisodeRecording(self.model)] * self.count
        if not isinstance(self.plant, GridPlant):
            self.plant.enable_recording()

    def set_plan_overlay(self, index: int, plan: Any) -> None:
        self._latest_recordings[index].planned_tours[-1] = plan

    def draw(self, index: int, window: bool) -> Array:
        return self._recordings[index].render_last_frame()

    def replay(self, index: int) -> EpisodeRecording | None:
        return self._latest_recordings.get(index)

    def close(self) -> None:
        if not isinstance(self.plant, GridPlant):
            self.plant.close()

    def _record_step(self, index: int) -> None:
        trajectory = None if isinstance(self.plant, GridPlant) else self.plant.pop_trajectory(index)
        self._recordings[index].record_step(self._states[index], self._beliefs[index], trajectory)


@jit_inline
def _sample_readings(
    accuracy: Array, state: Any, beliefs: Array, readings: Array, env_index: int
) -> None:
    """Sample one environment's sensor readings, and update its belief."""
    for switch in range(accuracy.shape[1]):
        correct_probability = accuracy[state.cell, switch]
        readings[env_index, switch] = 0
        if correct_probability > UNINFORMATIVE_ACCURACY:
            reads_on = (state.switch_bits >> switch & 1) == (
                sample_uniform(state) < correct_probability
            )
            beliefs[env_index, switch] = compute_posterior(
                beliefs[env_index, switch], correct_probability, reads_on
            )[0]
            readings[env_index, switch] = 2 * reads_on - 1


@jit_kernel
def _reset_envs(
    accuracy: Array,
    states: Array,
    beliefs: Array,
    readings: Array,
    indices: Array,
    start_cell: int,
    on_probability: float,
) -> None:
    for env_index in indices:
        state = states[env_index]
        for switch in range(accuracy.shape[1]):
            state.switch_bits |= (sample_uniform(state) < on_probability) << switch
            beliefs[env_index, switch] = on_probability
        state.cell = start_cell
        state.previous_switch_bits = state.switch_bits
        state.command_status = CommandStatus.NONE.value
        _sample_readings(accuracy, state, beliefs, readings, env_index)


@jit_kernel
def _finish_step(
    accuracy: Array,
    states: Array,
    beliefs: Array,
    readings: Array,
    max_episode_steps: int,
    rewards: Array,
    durations: Array,
    terminated: Array,
) -> None:
    for env_index, state in enumerate(states):
        state.step_count += 1
        # The step limit applies the same final penalty as `done`, so it is a termination and
        # not a truncation: there is no remaining value to bootstrap.
        is_terminal = (
            state.last_command == Command.DONE.value or state.step_count >= max_episode_steps
        )
        terminated[env_index] = is_terminal
        reward = -COMMAND_COST
        if is_terminal or state.switch_bits != state.previous_switch_bits:
            for switch in range(accuracy.shape[1]):
                is_on = state.switch_bits >> switch & 1
                was_on = state.previous_switch_bits >> switch & 1
                reward += SWITCH_REWARD * (was_on - is_on - is_terminal * is_on)
                state.wrong_flip_count += is_on > was_on
        rewards[env_index] = reward
        durations[env_index] = state.clock - state.command_start_time
        state.previous_switch_bits = state.switch_bits
        state.command_start_time = state.clock
        _sample_readings(accuracy, state, beliefs, readings, env_index)
