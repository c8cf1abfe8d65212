"""A recording of one episode, from which a frame can be rendered at any time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.household.floor_plan import Command, grid_to_world
from simyard.sims.household.model import SwitchesModel
from simyard.sims.household.rendering.renderer import FrameState, SwitchesRenderer
from simyard.sims.household.simulation import geometry

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FRAME_SECONDS = 0.6
_FLIP_FRAME_SECONDS = 0.2
_MAX_FRAMES = 600
_FINAL_FRAME_REPEATS = 10


class EpisodeRecording:
    fps = 10.0

    def __init__(self, model: SwitchesModel) -> None:
        self._model = model
        self._states: list[Any] = []
        self._beliefs: list[Array] = []
        self._trajectory: list[Array] = []
        self.planned_tours: list[list[int] | None] = []
        """For each command, the switches that the planner intended to visit, in order."""

    def make_empty(self) -> EpisodeRecording:
        return EpisodeRecording(self._model)

    def record_step(self, state: Any, belief: Array, trajectory: list[Array] | None) -> None:
        """Record the state after a reset or a command. `trajectory` is None for the grid plant."""
        self._trajectory += self._synthesize_trajectory(state) if trajectory is None else trajectory
        self._states.append(state.copy())
        self._beliefs.append(belief.copy())
        self.planned_tours.append(None)

    def frames(self) -> Iterator[Array]:
        """Yield the video frames, at six times real time and slower during a flip."""
        clocks = [state["clock"] for state in self._states]
        times = []
        for start_time, state in zip(clocks, self._states[1:], strict=False):
            is_flip = state["last_command"] == Command.FLIP
            interval = _FLIP_FRAME_SECONDS if is_flip else _FRAME_SECONDS
            times += np.arange(start_time, state["clock"] - 1e-6, interval).tolist()
        renderer = SwitchesRenderer(self._model)
        yield from map(
            renderer.render_frame, self._interpolate_frames(times[:: len(times) // _MAX_FRAMES + 1])
        )
        final_frame = renderer.render_frame(*self._interpolate_frames(clocks[-1:]))
        yield from [final_frame] * _FINAL_FRAME_REPEATS

    def render_last_frame(self) -> Array:
        frame_states = self._interpolate_frames([self._states[-1]["clock"]])
        return SwitchesRenderer(self._model).render_frame(*frame_states)

    def chart(self) -> Figure:
        """Return a figure of the final frame, which shows the robot's whole path."""
        from matplotlib.figure import Figure

        figure = Figure()
        figure.figimage(self.render_last_frame(), resize=True)
        return figure

    def _interpolate_frames(self, times: list[float]) -> Iterator[FrameState]:
        trajectory = np.array(self._trajectory)
        clocks = np.array([state["clock"] for state in self._states])
        trajectory[:, 3] = np.unwrap(trajectory[:, 3])
        for time in times:
            completed_step = int(clocks.searchsorted(time + 1e-6)) - 1
            configuration = np.array(
                [np.interp(time, trajectory[:, 0], column) for column in trajectory.T[1:]]
            )
            path = np.vstack([trajectory[trajectory[:, 0] <= time, 1:3], configuration[:2]])
            current_step = min(completed_step + 1, len(clocks) - 1)
            is_running = current_step > completed_step
            yield FrameState(
                seconds=time,
                pose=configuration[:3],
                joint_angles=configuration[3:5],
                rocker_angles=configuration[5:],
                path=path,
                state=self._states[completed_step],
                belief=self._beliefs[completed_step],
                command=int(self._states[current_step]["last_command"]) if is_running else None,
                planned_tour=self.planned_tours[current_step] if is_running else None,
            )

    def _synthesize_trajectory(self, state: Any) -> list[Array]:
        """Return trajectory samples for a grid command: a turn in place, then a translation."""
        floor_plan = self._model.floor_plan
        position = grid_to_world(floor_plan.cell_coordinates[state["cell"]])
        switch = floor_plan.switch_indices[state["cell"]]
        is_on = state["switch_bits"] >> np.arange(self._model.switch_count) & 1
        rocker_angles = geometry.ROCKER_LIMIT_ANGLE * (2 * is_on - 1)
        end_sample = np.hstack(
            [state["clock"], position, 0, geometry.STOWED_ARM_ANGLES, rocker_angles]
        )
        if not self._trajectory:
            return [end_sample]
        turn_sample = self._trajectory[-1].copy()
        east, north = position - turn_sample[1:3]
        if east or north:
            turn_sample[3] = np.arctan2(north, east)
        elif state["last_command"] == Command.FLIP and switch >= 0:
            turn_sample[3] = geometry.compute_switch_poses(floor_plan)[switch, 2]
        turn_sample[0] = 0.75 * turn_sample[0] + 0.25 * end_sample[0]
        end_sample[3] = turn_sample[3]
        return [turn_sample, end_sample]
