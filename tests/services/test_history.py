"""`task.history` on third-party environments, compared with layouts written out by hand."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from simyard.controllers.policies.registry import load_policy_file, make_policy
from simyard.services import InputError, compare, evaluate, export, load_policy, train
from simyard.services.config.loader import load_config
from simyard.services.runs.directory import RunDirectory
from simyard.services.tasks.resolution import resolve_task
from simyard.services.training.resolution import resolve_run
from simyard.sims.vector.env_batch import EnvBatch

IMAGE_SPACE = spaces.Box(0, 255, (24, 24, 3), np.uint8)


class CounterEnv(gymnasium.Env):
    """Every value of its observation counts from 1, and an episode has 3 steps."""

    action_space = spaces.Discrete(3, start=5)

    def __init__(self, space=None, mask_in_info=False):
        self.observation_space = spaces.Box(0, 9, (1,)) if space is None else space
        self.info = {"action_mask": np.array([1, 0, 1], np.int8)} if mask_in_info else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 1
        return self.fill_space(self.observation_space), self.info

    def step(self, action):
        self.count += 1
        return self.fill_space(self.observation_space), 0.0, False, self.count == 4, self.info

    def fill_space(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.fill_space(child) for key, child in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self.fill_space, space))
        value = 1 if isinstance(space, spaces.MultiBinary) else self.count
        return np.full(space.shape, value, space.dtype)[()]


class RecallEnv(gymnasium.Env):
    """The second action earns 1 if it repeats the cue, which only the first observation shows."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        self.step_count = 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.step_count += 1
        is_last = self.step_count == 2
        return np.float32([0]), float(is_last and action == self.cue), is_last, False, {}


def make_envs(task, depth=2):
    source = resolve_task(task)[1]({"history": depth}).source
    return EnvBatch(source, source.shard_size or 1)


def save_random_policy(run, path):
    spec = run.training_spec.rollout_spec.policy_spec
    weights = spec.architecture.init_actor(1.0, np.random.default_rng(0))
    weights["mean"] = np.zeros(spec.observations.actor_size, np.float32)
    weights["scale"] = weights["mean"] + 1
    make_policy(spec, weights).save(path)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_flat_history_resets_with_each_episode(mode):
    envs = make_envs(
        CounterEnv if mode is None else lambda: SyncVectorEnv([CounterEnv], autoreset_mode=mode)
    )
    first_observation = [1, 1, 0, 0, 0, 1, 0, 0, 0]
    assert envs.reset([0])[0].tolist() == first_observation
    assert envs.step(np.array([7])).observation[0].tolist() == [2, 1, 0, 0, 1, 1, 0, 0, 0]
    envs.step(np.array([5]))
    transition = envs.step(np.array([6]))
    assert transition.next_observation[0].tolist() == [4, 3, 0, 1, 0, 2, 1, 0, 0]
    if mode is AutoresetMode.NEXT_STEP:
        transition = envs.step(np.array([6]))
    assert transition.observation[0].tolist() == first_observation


def test_dict_history_stacks_frames_and_keeps_mask():
    space = spaces.Dict(
        camera=IMAGE_SPACE,
        mode=spaces.Discrete(9),
        arm=spaces.Tuple([spaces.Box(0, 9, (2,))]),
        action_mask=spaces.MultiBinary(3),
    )
    envs = make_envs(partial(CounterEnv, space))
    envs.reset([0])
    observation = envs.step(np.array([6])).observation
    assert observation["camera"].dtype == np.uint8
    assert observation["camera"][0, 5, 5].tolist() == [2, 2, 2, 1, 1, 1, 1, 1, 1]
    observation = envs.step(np.array([7])).observation
    assert observation["mode"].tolist() == [3]
    assert observation["mode_history"].tolist() == [[2, 1]]
    assert observation["arm.0_history"].tolist() == [[2, 2, 1, 1]]
    assert observation["past_actions"].tolist() == [[2, 1]]
    assert observation["action_mask"].tolist() == [[1, 1, 1]]
    assert observation in gymnasium.vector.utils.batch_space(envs.observation_space, 1)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((24, 24), (24, 24, 3)), ((2, 24, 24), (6, 24, 24)), ((2, 24, 32, 3), (2, 24, 32, 9))],
)
def test_frames_extend_channel_axis(shape, expected):
    envs = make_envs(partial(CounterEnv, spaces.Box(0, 255, shape, np.uint8)))
    assert envs.reset([0])["observation"].shape == (1, *expected)


@pytest.mark.parametrize("mask_in_info", [False, True])
@pytest.mark.parametrize("shape", [(6, 7, 2), (2, 6, 7)])
def test_stack_keeps_channel_order_of_its_frames(shape, mask_in_info):
    task = partial(CounterEnv, spaces.Box(0, 9, shape, np.uint8), mask_in_info)
    leaves = resolve_task(task)[1]({"history": 3}).policy_spec.observations.leaves
    assert [leaf.image.shape for leaf in leaves if leaf.image] == [(6, 7, 8)]


def test_binary_board_stacks_as_image():
    envs = make_envs(partial(CounterEnv, spaces.MultiBinary((8, 8, 2))))
    assert envs.reset([0])["observation"][0] in envs.observation_space["observation"]
    assert envs.observation_space["observation"].shape == (8, 8, 6)


def test_history_of_critic_only_key_is_hidden_from_actor():
    space = spaces.Dict(public=spaces.Box(0, 9, (1,)), secret=spaces.Box(0, 9, (1,)))
    config = load_config(None, {"task.history": 1, "algo.critic_only": ["secret"]}, workers=0)
    spec = resolve_run(partial(CounterEnv, space), config, None, None).training_spec.rollout_spec
    keys = {leaf.path[0] for leaf in spec.policy_spec.observations.actor_leaves}
    assert keys == {"public", "public_history", "past_actions"}


@pytest.mark.parametrize("mask_in_info", [False, True])
@pytest.mark.parametrize("space", [spaces.Box(0, 9, (2,)), spaces.Discrete(9), IMAGE_SPACE])
def test_loaded_policy_keeps_its_own_history(space, mask_in_info, tmp_path):
    task = partial(CounterEnv, space, mask_in_info)
    config = load_config(None, {"task.history": 2}, workers=0)
    save_random_policy(resolve_run(task, config, None, None), tmp_path / "policy")
    policy = load_policy_file(tmp_path / "policy")
    batches = []
    act = policy.act
    policy.act = lambda batch: batches.append(batch) or act(batch)
    env = task()
    envs = make_envs(task)
    expected = envs.reset([0])
    for _ in range(2):
        policy.reset()
        observation, info = env.reset()
        for _ in range(3):
            action = policy(observation, info.get("action_mask"))
            np.testing.assert_equal(batches[-1], expected)
            observation = env.step(action)[0]
            expected = envs.step(np.array([action])).observation


def test_environment_keeps_its_own_history_parameter():
    instance = resolve_task(lambda history: CounterEnv(spaces.Box(0, 9, (history,))))[1](
        {"history": 5}
    )
    assert instance.policy_spec.observations.size == 5


@pytest.mark.parametrize(
    ("factory", "expected_size"),
    [
        (lambda **kwargs: CounterEnv(spaces.Box(0, 9, (kwargs.get("history", 1),))), 5),
        (lambda **kwargs: CounterEnv(spaces.Box(0, 9, (kwargs["history"],))), 5),
        (lambda **kwargs: CounterEnv(**kwargs), 1 + 5 * (1 + 3)),
        (lambda **kwargs: CounterEnv(), 1 + 5 * (1 + 3)),
    ],
    ids=["optional", "required", "rejected", "ignored"],
)
def test_environment_keeps_its_own_history_in_kwargs(factory, expected_size):
    instance = resolve_task(factory)[1]({"history": 5})
    assert instance.policy_spec.observations.size == expected_size


def test_runs_of_gymnasium_id_compare_across_histories(tmp_path):
    runs = {name: tmp_path / name for name in ("stacked", "plain")}
    for name, settings in ("stacked", {"task.history": 1}), ("plain", {}):
        run = resolve_run("CartPole-v1", load_config(None, settings, workers=0), None, None)
        runs[name].mkdir()
        RunDirectory(runs[name]).write_record(run.record | {"versions": {}}, {})
        save_random_policy(run, runs[name] / "policy.safetensors")
    assert set(compare("CartPole-v1", runs, episodes=2, workers=0)["agents"]) == set(runs)


def test_bad_depth_is_rejected():
    with pytest.raises(InputError, match=r"Bad value -1 for task\.history"):
        make_envs("CartPole-v1", -1)


def test_model_is_unavailable_under_history():
    instance = resolve_task("FrozenLake-v1")[1]({"history": 1})
    assert instance.model_provider.get_equivalent_finite_model() is None


@pytest.mark.long
def test_history_solves_recall_task(tmp_path):
    settings = {"task.history": 1, "algo.horizon": 32}
    result = train(RecallEnv, steps=15_000, workers=0, out=tmp_path / "run", settings=settings)
    assert result["eval"]["metrics"]["return"]["mean"] == 1
    assert evaluate(RecallEnv, tmp_path / "run", workers=0)["metrics"]["return"]["mean"] == 1
    policy = load_policy(tmp_path / "run")
    for cue in 0, 1:
        policy.reset()
        policy([2 * cue - 1])
        assert policy([0]) == cue
    datasheet = export(tmp_path / "run", tmp_path / "policy.onnx", task=RecallEnv)
    assert "The history" in str(datasheet)
