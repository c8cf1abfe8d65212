"""A custom planner, compared with the built-in one on the same episodes."""

import numpy as np

from simyard.services import Planner, compare


class Pseudoinverse(Planner):
    """Moves the end effector straight to the goal, with the Jacobian's pseudoinverse."""

    reads = ("angles", "goal")
    commands = ("joint speeds",)

    def act(self, observations):
        poses, jacobians = self.model.kinematics(self.read(observations, "angles"))
        velocity = 4 * (self.read(observations, "goal") - poses[..., 3])
        joint_speeds = (np.linalg.pinv(jacobians[:, :3]) @ velocity[..., None])[..., 0]
        normalized_speeds = joint_speeds / self.model.robot.tuning.cruise
        return normalized_speeds / np.abs(normalized_speeds).max(axis=1, keepdims=True).clip(1)


if __name__ == "__main__":
    for name, scores in compare("arm-reach", ["ik", Pseudoinverse], episodes=40)["agents"].items():
        print(f"{name}: {scores['metrics']['success']['mean']}")
