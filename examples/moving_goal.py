"""A subclass of arm-reach, with an energy penalty and a goal that moves."""

import numpy as np

from simyard.services import ArmReach, compare, train


class MovingGoal(ArmReach):
    def conclude(self):  # The goal circles at 0.08 m/s, and ends where it was sampled.
        turn = 2 * np.pi / self.model.episode_seconds
        angles = turn * (self.plant.clock - self.period / 2)
        self.goals[:, :2, 3] += 0.08 * self.period * np.stack([np.cos(angles), np.sin(angles)], 1)
        return super().conclude()

    def compute_reward_terms(self, features):
        angles, speeds = features.joints
        masses, _ = self.model.dynamics(angles, speeds)
        kinetic_energy = np.einsum("ni,nij,nj->n", speeds, masses, speeds) / 2
        return super().compute_reward_terms(features) | {"energy": -0.05 * kinetic_energy}

    def is_solved(self, features):  # The tool follows the goal, so it is not at rest.
        return features.distance < self.model.tolerance


if __name__ == "__main__":
    run = train(MovingGoal)["run"]
    for name, scores in compare(MovingGoal, ["ik", run], episodes=100)["agents"].items():
        print(f"{name}: {scores['metrics']['success']['mean']}")
