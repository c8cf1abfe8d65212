import sys
from contextlib import closing
from functools import partial

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from tiny_envs import CorridorEnv, EndlessEnv, MaskedEnv, make_corridor_vector

from simyard.services import InputError, evaluate, load_policy, train
from simyard.services.tasks.resolution import resolve_task
from simyard.sims.vector.env_batch import EnvBatch

# The subprocesses of an AsyncVectorEnv cannot import a test module.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def build_task_instance(task):
    return resolve_task(task)[1]({})


def open_batch(task):
    source = build_task_instance(task).source
    return closing(EnvBatch(source, source.shard_size or 1))


def make_sync(make_env, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([make_env] * 2, autoreset_mode=mode)


def make_async(make_env):
    return AsyncVectorEnv([make_env] * 2)


def make_masked():
    return wrappers.OrderEnforcing(MaskedEnv("method"))


class BatchMasks(VectorWrapper):
    def action_masks(self):
        return [env.mask for env in self.unwrapped.envs]


class ListMask(MaskedEnv):
    def _observe(self):
        return super()._observe()[0], {"action_mask": self.mask.tolist()}


@pytest.mark.parametrize(
    "task",
    [
        *(partial(make_sync, make_masked, mode) for mode in AutoresetMode),
        lambda: wrappers.vector.RecordEpisodeStatistics(make_sync(make_masked)),
        lambda: VectorWrapper(BatchMasks(make_sync(partial(MaskedEnv, "attribute")))),
        partial(make_sync, partial(ListMask, "info"), AutoresetMode.SAME_STEP),
        pytest.param(partial(make_async, make_masked), marks=pytest.mark.long),
    ],
)
def test_vector_env_masks_are_obeyed(task):
    """`MaskedEnv` raises on a forbidden action."""
    with open_batch(task) as envs:
        observation = envs.reset([5, 5])
        for _ in range(12):
            assert observation["action_mask"].sum(axis=1).tolist() == [2, 2]
            observation = envs.step(observation["action_mask"].argmax(axis=1)).observation


class UndeclaredMode(VectorWrapper):
    def __init__(self, mode, old_keys=False):
        super().__init__(make_corridor_vector(mode, 2, duration=2.5))
        self.metadata = {}
        self.old_keys = old_keys

    def step(self, actions):
        *result, info = self.env.step(actions)
        if self.old_keys and "final_obs" in info:
            info = {"final_observation": info["final_obs"], "final_info": [{"duration": 2.5}] * 2}
        return *result, info


@pytest.mark.parametrize(
    "arguments",
    [(AutoresetMode.NEXT_STEP,), (AutoresetMode.SAME_STEP,), (AutoresetMode.SAME_STEP, True)],
)
def test_undeclared_autoreset_mode_is_inferred(arguments):
    transitions = []
    with open_batch(partial(UndeclaredMode, *arguments)) as envs:
        observation = envs.reset([0, 0])
        while len(transitions) < 6:
            step = envs.step(np.zeros(2, int))
            if step.valid[0]:
                transitions.append((observation[0], step.next_observation[0], step.duration[0]))
            observation = step.observation
    assert transitions == [(0, 1, 2.5), (1, 2, 2.5), (2, 1, 2.5)] * 2


class FloatsInIntegerBox(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, nested=False, initial_value=0):
        self.initial_value = initial_value
        self.nest = (lambda leaf: {"x": leaf}) if nested else (lambda leaf: leaf)
        box = spaces.Box(0, 1, (1,), np.uint8)
        self.observation_space = spaces.Dict(x=box) if nested else box

    def reset(self, *, seed=None, options=None):
        return self.nest(np.array([self.initial_value])), {}

    def step(self, action):
        return self.nest(np.array([0.75])), 0, True, False, {}


@pytest.mark.parametrize("nested", [False, True])
def test_floats_under_an_integer_box_keep_their_values(nested):
    with open_batch(partial(FloatsInIntegerBox, nested, 0.25)) as envs:
        observation = envs.reset([0])
    assert (observation["x"] if nested else observation).item() == 0.25
    with open_batch(partial(FloatsInIntegerBox, nested, 0)) as envs:
        envs.reset([0])
        outcome = envs.step(np.zeros(1, int)).next_observation
    assert (outcome["x"] if nested else outcome).item() == 0.75


@pytest.mark.parametrize("batch", [make_sync, pytest.param(make_async, marks=pytest.mark.long)])
def test_vector_env_that_would_truncate_floats_is_rejected(batch):
    with pytest.raises(InputError, match=r"\['x'\] holds floats under an integer Box"):
        build_task_instance(partial(batch, partial(FloatsInIntegerBox, True, 0.0)))


def make_long_episode():
    env = CorridorEnv()
    env.step = lambda action: (0, 1, False, False, {})
    return wrappers.OrderEnforcing(wrappers.TimeLimit(env, 10_007))


gymnasium.register("LongEpisode-v0", make_long_episode)


def test_time_limit_without_spec_is_not_shortened():
    result = evaluate(make_long_episode, "random", episodes=1)
    assert result["metrics"]["return"]["mean"] == 10_007
    assert "cut_short" not in result


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("LongEpisode-v0", 10_007),
        (lambda: VectorWrapper(make_sync(make_long_episode)), 10_007),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=900), 900),
        (lambda: gymnasium.make_vec("CartPole-v1", 2, "sync", max_episode_steps=900), 900),
        (EndlessEnv, 10_000),
    ],
)
def test_time_limit_is_found_at_any_depth(task, expected):
    assert build_task_instance(task).max_episode_steps == expected


class Int32Seed(CorridorEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed and int(np.int32(seed)))


class RecordedSeed(CorridorEnv):
    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return super().reset(seed=seed)


@pytest.mark.parametrize("task", [Int32Seed, partial(make_sync, Int32Seed)])
def test_env_with_int32_seeds_is_evaluated(task):
    assert evaluate(task, "random", episodes=20)["metrics"]["return"]["mean"] == 3


def test_other_envs_get_the_full_seed():
    with open_batch(RecordedSeed) as envs:
        envs.reset([2**32 - 1])
        assert envs.first_env.envs[0].seed == 2**32 - 1


@pytest.mark.parametrize(
    ("make_sub_env", "mismatch"),
    [
        (CorridorEnv, None),
        (lambda: wrappers.FlattenObservation(CorridorEnv()), "another observation space"),
        (partial(CorridorEnv, rewards=(1, 1, 2)), "plays a seeded episode differently"),
        (partial(CorridorEnv, "terminated"), "plays a seeded episode differently"),
        (Int32Seed, "could not replay a seeded episode (OverflowError)"),
    ],
)
def test_vector_entry_point_is_used_only_if_equivalent(make_sub_env, mismatch, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec(
        "TwoForms-v0",
        CorridorEnv,
        vector_entry_point=lambda num_envs: SyncVectorEnv([make_sub_env] * num_envs),
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    task_instance = build_task_instance(spec.id)
    if mismatch:
        assert task_instance.get_training_source(16) == task_instance.source
        assert mismatch in task_instance.get_notes()[0]
    else:
        assert task_instance.get_training_source(16).shard_size == 8
        assert task_instance.get_notes() == []


@pytest.mark.parametrize("settings", [{}, {"max_episode_steps": 7}, {"sutton_barto_reward": True}])
def test_cartpole_trains_on_its_vector_entry_point(settings):
    source = resolve_task("CartPole-v1")[1](settings).get_training_source(64)
    assert type(EnvBatch(source, 64).first_env).__name__ == "CartPoleVectorEnv"


class OldStep(CorridorEnv):
    def step(self, action):
        return 0, 1, False, {}


class OldResetResult(CorridorEnv):
    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self, size=2):
        super().__init__()
        self.size = size

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.size)


class OldResetArguments(CorridorEnv):
    def reset(self):
        return 0


class OldWrapper(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, done, info = self.env.step(action)
        return observation, reward, done, info


class OldPackageEnv(type("Env", (), {"__module__": "gym.core"})):
    pass


gymnasium.register("OldStep-v0", OldStep, max_episode_steps=5)
gymnasium.register("OldPackage-v0", OldPackageEnv)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (OldStep, "four values"),
        ("OldStep-v0", "four values"),
        (partial(make_sync, OldStep), "four values"),
        (lambda: OldWrapper(CorridorEnv()), "four values"),
        (OldResetResult, "not the observation alone"),
        (lambda: wrappers.FlattenObservation(OldResetResult(3)), "not the observation alone"),
        (partial(make_sync, OldResetResult), "not the observation alone"),
        (OldResetArguments, "seed=None"),
        (OldPackageEnv, "`gym` package"),
        ("OldPackage-v0", "`gym` package"),
    ],
)
def test_old_gym_api_error(task, cause):
    with pytest.raises(InputError, match=f"old Gym API.*{cause}"):
        evaluate(task, "random")


def test_old_step_error_in_training(tmp_path):
    with pytest.raises(InputError, match="old Gym API"):
        train(OldStep, workers=0, out=tmp_path)


class TextKeysEnv(CorridorEnv):
    observation_space = spaces.Dict(
        mission=spaces.Text(9),
        state=spaces.Dict(hint=spaces.Space(dtype=str), position=spaces.Discrete(3)),
    )

    def reset(self, *, seed=None, options=None):
        position, info = super().reset(seed=seed)
        return self.make_observation(position), info

    def step(self, action):
        position, *rest = super().step(action)
        return self.make_observation(position), *rest

    def make_observation(self, position):
        return {"mission": "walk", "state": {"hint": "go on", "position": position}}


@pytest.mark.parametrize("task", [TextKeysEnv, partial(make_sync, TextKeysEnv, "SameStep")])
def test_text_keys_are_dropped_with_a_note(task):
    assert [x.split()[3] for x in build_task_instance(task).get_notes()] == [
        "'mission'",
        "'state.hint'",
    ]
    assert evaluate(task, "random", episodes=2)["metrics"]["return"]["mean"] == 3


def test_policy_accepts_an_observation_with_text_keys(tmp_path):
    train(TextKeysEnv, steps=1, workers=0, out=tmp_path, settings={"algo.horizon": 8})
    policy = load_policy(tmp_path)
    assert policy(TextKeysEnv().make_observation(2)) == policy({"state": {"position": 2}})


def test_origin_redacts_bound_secrets():
    def make_env(size, api_key, password=None):
        return CorridorEnv()

    origin = build_task_instance(partial(make_env, 3, "hunter-two", password="swordfish")).origin
    assert origin == f'["{CorridorEnv.__name__}", [3, "<redacted>"], {{"password": "<redacted>"}}]'


def test_vector_entry_point_check_raises_simyard_errors(monkeypatch):
    monkeypatch.setattr("simyard.services.tasks.vector_entry_point._get_values", None)
    with pytest.raises(TypeError, match="not callable"):
        build_task_instance("CartPole-v1")
