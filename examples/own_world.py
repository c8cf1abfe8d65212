"""A custom world, vectorized over a batch of environments and trained end to end."""

import numpy as np
from gymnasium.spaces import Box

from simyard.services import Outcome, TaskSettings, World, train


class CartSettings(TaskSettings):
    mass: float = 1.0


class Carts(World):
    """Push a cart along a line until it rests at zero."""

    settings_class = CartSettings
    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Box(-1, 1, (1,))
    period = 0.1

    def __init__(self, count, model):
        super().__init__(count, model)
        self.position, self.velocity, self.step_count = np.zeros((3, count))

    def begin(self, indices):
        self.position[indices] = self.uniform(indices, -2, 2)
        self.velocity[indices] = 0
        self.step_count[indices] = 0

    def apply(self, actions):
        self.velocity += actions[:, 0] / self.settings.mass * self.period
        self.position += self.velocity * self.period
        self.step_count += 1

    def conclude(self):
        distance = np.abs(self.position)
        terminated = np.zeros(self.count, bool)
        truncated = self.step_count >= 80
        return Outcome(-distance, terminated, truncated, {"success": distance < 0.05})

    def observe(self):
        return np.column_stack([self.position, self.velocity]).astype(np.float32)


if __name__ == "__main__":
    result = train(Carts, steps=200_000, settings={"task.mass": 0.5})
    print("success:", result["eval"]["metrics"]["success"]["mean"])
