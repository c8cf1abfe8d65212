"""A quadruped, the Unitree A1 of PyBullet's data, learns to follow velocity commands.

A clock lifts the diagonal pairs of legs in turn, regardless of the command. The policy adds an
offset to each joint's target, and so learns to walk in any direction, to turn and to balance.
"""

from pathlib import Path

import numpy as np
import pybullet_data
from gymnasium.spaces import Box

from simyard.services import (
    ContactSensor,
    Outcome,
    Preset,
    SceneModel,
    SceneSpec,
    SceneTask,
    load_scene_robot,
    make_preset,
    train,
)

# The joints are the hip, thigh and calf of the front right, front left, rear right and rear left.
STANDING_ANGLES = np.tile([0.0, 0.8, -1.5], 4)
LIFT_ANGLES = np.tile([0.0, 0.35, -0.7], 4)
LEG_SIGNS = np.repeat([1, -1, -1, 1], 3)
ACTION_SCALES = np.tile([0.35, 0.6, 0.5], 4)  # rad
START_POSE = 0, 0, 0.32, 1, 0, 0, 0
MAX_COMMAND = np.array([1.0, 0.5, 1.0])  # Forward and leftward in m/s, and the yaw rate in rad/s
STEPS_PER_COMMAND = 100
STEPS_PER_STRIDE = 12


class QuadrupedModel(SceneModel):
    def __init__(self, settings):
        super().__init__(settings)
        path = Path(pybullet_data.getDataPath(), "a1", "a1.urdf")
        self.robot = robot = load_scene_robot(path, stiffness=50, damping=1)
        self.scene_spec = SceneSpec(
            robot.links,
            robot.servos,
            period=0.03,
            has_floating_base=True,
            contact_sensors=(ContactSensor(robot.get_link_index("trunk")),),
        )


class Quadruped(SceneTask):
    """Success is no fall, and mean errors under 0.2 m/s and 0.3 rad/s over two commands."""

    model_class = QuadrupedModel
    observation_space = Box(-np.inf, np.inf, (56,))
    action_space = Box(-1, 1, (12,))
    metrics = ("velocity_error", "yaw_rate_error", "fall")
    episode_steps = 2 * STEPS_PER_COMMAND
    presets = (
        Preset({}, {"video": True}),
        make_preset(
            "ppo", {}, 800_000, horizon=16, epochs=4, gamma=0.93, initial_std=0.3, final_std=0.08
        ),
    )

    def __init__(self, count, model):
        super().__init__(count, model)
        self.commands = np.zeros((count, 3))
        self.actions = np.zeros((count, 12))
        self.action_changes = np.zeros((count, 12))
        self.error_sums = np.zeros((count, 2))
        self.step_counts = np.zeros(count, int)

    def begin(self, indices):
        state = self.scene.state
        state.base_poses[indices] = START_POSE
        state.joint_positions[indices] = STANDING_ANGLES + self.uniform(indices, -0.05, 0.05, 12)
        self.scene.reset(indices)
        self.commands[indices] = self.uniform(indices, -MAX_COMMAND, MAX_COMMAND, 3)
        self.actions[indices] = 0
        self.error_sums[indices] = 0
        self.step_counts[indices] = 0

    def apply(self, actions):
        self.action_changes = actions - self.actions
        self.actions = actions.copy()
        self.step_counts += 1
        lifts = np.maximum(LEG_SIGNS * self.get_clock()[:, :1], 0)
        targets = STANDING_ANGLES + lifts * LIFT_ANGLES + actions * ACTION_SCALES
        self.scene.step(np.arange(self.count), targets)

    def conclude(self):
        linear, angular, up = self.get_base_motion()
        velocity_error = np.linalg.norm(linear[:, :2] - self.commands[:, :2], axis=1)
        yaw_rate_error = np.abs(angular[:, 2] - self.commands[:, 2])
        reward = (
            np.exp(-velocity_error / 0.4)
            + 0.5 * np.exp(-yaw_rate_error / 0.5)
            - 5 * np.square(up[:, :2]).sum(axis=1)
            - 0.5 * np.square(self.action_changes).mean(axis=1)
            - 0.3 * np.square(self.actions).mean(axis=1)
        )
        has_fallen = self.scene.state.contacts[:, 0] | (up[:, 2] < 0.5)
        reward[has_fallen] = -5
        truncated = (self.step_counts >= self.episode_steps) & ~has_fallen
        self.error_sums += np.column_stack([velocity_error, yaw_rate_error])
        mean_errors = self.error_sums / self.step_counts[:, None]
        info = {
            "success": truncated & (mean_errors < (0.2, 0.3)).all(axis=1),
            "velocity_error": mean_errors[:, 0],
            "yaw_rate_error": mean_errors[:, 1],
            "fall": has_fallen,
        }
        indices = np.flatnonzero(self.step_counts == STEPS_PER_COMMAND)
        self.commands[indices] = self.uniform(indices, -MAX_COMMAND, MAX_COMMAND, 3)
        return Outcome(reward, has_fallen, truncated, info)

    def observe(self):
        state = self.scene.state
        clock = self.get_clock()
        # A stride is about the command times the clock, a product that is slow to learn.
        strides = (self.commands[:, :, None] * clock[:, None]).reshape(self.count, -1)
        sensors = *self.get_base_motion(), state.joint_positions, state.joint_velocities
        return np.hstack([*sensors, self.actions, self.commands, clock, strides], dtype=np.float32)

    def get_base_motion(self):
        """Return the linear velocity, the angular velocity and the vertical, in the base's axes."""
        linear, angular = np.split(self.scene.state.base_velocities, 2, axis=1)
        return [self.to_base_axes(vectors) for vectors in (linear, angular, (0, 0, 1))]

    def get_clock(self):
        phases = 2 * np.pi / STEPS_PER_STRIDE * self.step_counts
        return np.column_stack([np.sin(phases), np.cos(phases)])

    def get_caption(self, index):
        return "forward {:+.2f} m/s    left {:+.2f} m/s    yaw {:+.2f} rad/s".format(
            *self.commands[index]
        )


if __name__ == "__main__":
    result = train(Quadruped)
    print("success:", result["eval"]["metrics"]["success"]["mean"])
