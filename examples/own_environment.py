"""Train on a Gymnasium environment defined in this script, then load the policy."""

import gymnasium
import numpy as np

from simyard.services import load_policy, train


class Puck(gymnasium.Env):
    """Push a puck along a line until it rests at zero."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-2, 2)
        self.velocity = 0.0
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.velocity += 0.1 * action[0]
        self.position += 0.1 * self.velocity
        self.step_count += 1
        info = {"success": abs(self.position) < 0.05}
        return self.get_observation(), -abs(self.position), False, self.step_count == 80, info

    def get_observation(self):
        return np.array([self.position, self.velocity], np.float32)


if __name__ == "__main__":
    result = train(Puck, steps=100_000)
    print("success:", result["eval"]["metrics"]["success"]["mean"])
    print("push at x = 1:", load_policy(result["run"])([1.0, 0.0])[0])
