import sys
from functools import partial

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from simyard.controllers.evaluation.shared_state import make_independence_check
from simyard.services import InputError, evaluate, train
from simyard.sims.vector.env_batch import EnvBatch, EnvSource

# The subprocesses of an AsyncVectorEnv cannot import a test module.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Walker(gymnasium.Env):
    """Advances one unit in each of five steps, with the distance as reward: the return is 5."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.position = 0.0
        self.reset_simulation()
        return self.get_observation(), {}

    def step(self, action):
        previous = self.position
        self.position = self.step_simulation()
        self.step_count += 1
        return self.get_observation(), self.position - previous, self.step_count == 5, False, {}

    def get_observation(self):
        return np.float32([self.position])

    def reset_simulation(self):
        pass

    def step_simulation(self):
        return self.position + 1


class ClassStateWalker(Walker):
    odometer = 0

    def reset_simulation(self):
        ClassStateWalker.odometer = 0

    def step_simulation(self):
        ClassStateWalker.odometer += 1
        return ClassStateWalker.odometer


class NoisyClassStateWalker(ClassStateWalker):
    """Draws a new generator in every reset, which an autoreset leaves unseeded."""

    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def get_observation(self):
        return self.rng.random(1, np.float32)


class UnseededClassStateWalker(ClassStateWalker):
    def get_observation(self):
        return np.random.default_rng().random(1, np.float32)


class SpaceNoiseWalker(Walker):
    """Samples its noise from a class attribute."""

    observation_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return super().reset(seed=seed)

    def get_observation(self):
        return self.observation_space.sample()


class BulletWalker(Walker):
    def __init__(self, private_client=False, noisy=False):
        import pybullet
        from pybullet_utils.bullet_client import BulletClient

        self.noise = 0.1 if noisy else 0
        if private_client:
            self.bullet = BulletClient(pybullet.DIRECT)
            self.close = lambda: self.bullet.disconnect()
        else:
            self.bullet = pybullet
            self.close = partial(pybullet.disconnect, pybullet.connect(pybullet.DIRECT))

    def get_observation(self):
        return np.float32([self.position + np.random.default_rng().normal(0, self.noise)])

    def reset_simulation(self):
        self.bullet.resetSimulation()
        self.bullet.setTimeStep(0.5)
        self.body = self.bullet.createMultiBody(baseMass=2)
        self.bullet.changeDynamics(self.body, -1, linearDamping=0)
        self.bullet.resetBaseVelocity(self.body, [0, 2, 0])

    def step_simulation(self):
        self.bullet.stepSimulation()
        return self.bullet.getBasePositionAndOrientation(self.body)[0][1]


class GlobalGeneratorWalker(Walker):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)  # noqa: NPY002
        return super().reset(seed=seed)

    def get_observation(self):
        return np.random.rand(1)  # noqa: NPY002


class AlternatingWalker(Walker):
    """Successive copies alternate between two variants of the task."""

    copy_count = 0

    def __init__(self):
        AlternatingWalker.copy_count += 1
        self.variant = AlternatingWalker.copy_count % 2

    def get_observation(self):
        return np.float32([self.variant])


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (ClassStateWalker, "share global state"),
        (NoisyClassStateWalker, "share global state"),
        (UnseededClassStateWalker, "share global state"),
        (lambda: SyncVectorEnv([ClassStateWalker] * 2), "share global state"),
        (lambda: SyncVectorEnv([lambda env=Walker(): env] * 2), "one environment twice"),  # noqa: B008
        (BulletWalker, "PyBullet's default client"),
        (partial(BulletWalker, noisy=True), "PyBullet's default client"),
    ],
)
def test_copies_that_share_state_are_rejected(task, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(task, "random", episodes=4)


def test_training_stops_on_shared_state(tmp_path):
    with pytest.raises(InputError, match="share global state"):
        train(ClassStateWalker, workers=0, out=tmp_path)


@pytest.mark.parametrize(
    "task",
    [
        GlobalGeneratorWalker,
        SpaceNoiseWalker,
        AlternatingWalker,
        partial(BulletWalker, private_client=True, noisy=True),
        pytest.param(lambda: AsyncVectorEnv([BulletWalker] * 2), marks=pytest.mark.long),
    ],
)
def test_independent_copies_are_evaluated(task):
    assert evaluate(task, "random", episodes=2)["metrics"]["return"]["mean"] == pytest.approx(5)


def test_check_runs_once_for_each_source():
    source = EnvSource(
        lambda num_envs: SyncVectorEnv([AlternatingWalker] * num_envs),
        validate=make_independence_check(),
    )
    EnvBatch(source, 2).close()
    copy_count = AlternatingWalker.copy_count
    EnvBatch(cloudpickle.loads(cloudpickle.dumps(source)), 2).close()
    assert AlternatingWalker.copy_count == copy_count + 2


@pytest.mark.long
@pytest.mark.usefixtures("ray_session")
def test_rollout_worker_reports_shared_state(tmp_path):
    with pytest.raises(InputError, match="share global state"):
        train(ClassStateWalker, workers=1, out=tmp_path)
