"""The step rates of MushroomRL's learners."""

import time

import gymnasium
import numpy as np
from mushroom_rl.algorithms.value import QLearning, SARSALambdaContinuous
from mushroom_rl.approximators.parametric import LinearApproximator
from mushroom_rl.core import Core, Environment, MDPInfo
from mushroom_rl.environments import GridWorld
from mushroom_rl.features import Features
from mushroom_rl.features.tiles import Tiles
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils import spaces
from mushroom_rl.utils.parameters import Parameter


class MountainCar(Environment):
    """A Gymnasium adapter, because MushroomRL's own supports only the old Gym API."""

    def __init__(self):
        self.env = gymnasium.make("MountainCar-v0").unwrapped
        box = spaces.Box(self.env.low, self.env.high)
        super().__init__(MDPInfo(box, spaces.Discrete(3), 0.99, 200))

    def reset(self, state=None):
        return self.env.reset()[0]

    def step(self, action):
        return *self.env.step(int(action[0]))[:3], {}


def make_tile_coding_sarsa():
    env = MountainCar()
    box = env.info.observation_space
    features = Features(tilings=Tiles.generate(8, [11, 11], box.low, box.high))
    sizes = {"input_shape": (features.size,), "output_shape": (3,), "n_actions": 3}
    policy = EpsGreedy(Parameter(0.03))
    learning_rate = Parameter(0.2 / 8)
    agent = SARSALambdaContinuous(
        env.info, policy, LinearApproximator, learning_rate, 0.9, features, sizes
    )
    return agent, env


def make_tabular_q_learning():
    env = GridWorld(4, 12, (3, 11), (3, 0))
    return QLearning(env.info, EpsGreedy(Parameter(0.1)), Parameter(0.2)), env


def measure_rate(seed: int, has_tiles: bool) -> float:
    np.random.seed(seed)  # noqa: NPY002
    core = Core(*(make_tile_coding_sarsa() if has_tiles else make_tabular_q_learning()))
    step_count = 30_000
    start_time = time.perf_counter()
    core.learn(n_steps=step_count, n_steps_per_fit=1, quiet=True)
    return step_count / (time.perf_counter() - start_time)
