"""Stable-Baselines3, sb3-contrib and SBX. `library` is the name of the module."""

import time

START_TIME = time.perf_counter()  # A time to a score includes the imports, as simyard's does.

import importlib  # noqa: E402
from functools import partial  # noqa: E402
from pkgutil import resolve_name  # noqa: E402
from types import SimpleNamespace  # noqa: E402

import gymnasium  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from stable_baselines3 import HerReplayBuffer  # noqa: E402
from stable_baselines3.common import vec_env  # noqa: E402

from simyard.services import evaluate  # noqa: E402
from simyard.services.tasks.registry import TASKS  # noqa: E402


class VectorEnvAdapter(vec_env.VecEnv):
    """A simyard vector environment, which resets in the same step, as a `VecEnv`."""

    def __init__(self, env_id: str, num_envs: int) -> None:
        self.envs = gymnasium.make_vec(env_id, num_envs)
        super().__init__(
            num_envs, self.envs.single_observation_space, self.envs.single_action_space
        )

    def reset(self):
        return self.envs.reset(seed=self._seeds[0])[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, info = self.envs.step(self.actions)
        done = terminated | truncated
        infos = [{} for _ in range(self.num_envs)]
        for index in np.flatnonzero(done):
            infos[index]["terminal_observation"] = info["final_obs"][index]
            infos[index]["TimeLimit.truncated"] = not terminated[index]
        return observations, rewards, done, infos

    def close(self):
        self.envs.close()

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.envs, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    set_attr = env_method = None  # Abstract, and unused in training.


def make_model(seed: int, library: str, task: str, recipe: dict):
    """`recipe` has the algorithm's keywords, and those that this function removes from it."""
    options = dict(recipe)
    algorithm = getattr(importlib.import_module(library), options.pop("algorithm"))
    torch.set_num_threads(options.pop("threads", 1))  # Faster than two, for small networks.
    num_envs = options.pop("envs")
    if task in TASKS:
        envs = VectorEnvAdapter(TASKS[task].gym_id, num_envs)
    else:
        env_class = getattr(vec_env, options.pop("vectorization", "DummyVecEnv"))
        envs = env_class([partial(gymnasium.make, task, disable_env_checker=True)] * num_envs)
    if options.pop("normalize", False):
        envs = vec_env.VecNormalize(envs, gamma=options["gamma"])
    has_goals = isinstance(envs.observation_space, gymnasium.spaces.Dict)
    if has_goals:
        options["replay_buffer_class"] = HerReplayBuffer
    policy = "MultiInputPolicy" if has_goals else "MlpPolicy"
    if recipe["algorithm"] == "RecurrentPPO":
        policy = "MlpLstmPolicy"
    if extractor := options.pop("extractor", None):
        options["policy_kwargs"] = {"features_extractor_class": resolve_name(extractor)}
    model = None
    if decay_steps := options.pop("decay_steps", None):
        # The peers' own progress restarts at each `learn` call.
        options["learning_rate"] = lambda _: (
            recipe["learning_rate"]
            * max(1 - (model.num_timesteps if model else 0) / decay_steps, 0.1)
        )
    model = algorithm(policy, envs, seed=seed, device="cpu", **options)
    return model


def train_for(model, seconds: float, chunk_steps: int) -> float:
    """Train for at least `seconds`, in multiples of `chunk_steps`, and return the time taken."""
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
        model.learn(chunk_steps, reset_num_timesteps=False)
    return elapsed_seconds


def measure_rate(seed, library, task, recipe, chunk_steps, seconds) -> float:
    """Return training steps per second, after two chunks that start up and compile."""
    model = make_model(seed, library, task, recipe)
    model.learn(2 * chunk_steps)
    start_steps = model.num_timesteps
    elapsed_seconds = train_for(model, seconds, chunk_steps)
    model.env.close()
    return (model.num_timesteps - start_steps) / elapsed_seconds


def measure_time_to_score(seed, library, task, recipe, goal: dict) -> dict:
    """Train until `goal["metric"]` reaches `goal["score"]`, or until the timeout.

    Evaluations are not timed. One of 100 episodes decides whether a full one is worth running.
    """
    model = make_model(seed, library, task, recipe)
    elapsed_seconds = time.perf_counter() - START_TIME
    normalizer = model.get_vec_normalize_env()

    state = None  # Of a recurrent policy

    def reset_state(seeds):
        nonlocal state
        state = None

    def select_actions(observations):
        nonlocal state
        inputs = normalizer.normalize_obs(observations) if normalizer else observations
        actions, state = model.predict(inputs, state, deterministic=True)
        return actions

    def evaluate_model(episode_count: int) -> dict:
        agent = SimpleNamespace(reset=reset_state, act=select_actions)
        return evaluate(task, agent, episodes=episode_count, seed=seed)["metrics"][goal["metric"]]

    reached = False
    while not reached and elapsed_seconds < goal["timeout_seconds"]:
        elapsed_seconds += train_for(model, goal["interval_seconds"], 256)
        score = evaluate_model(100)
        if score["high"] >= goal["score"]:
            score = evaluate_model(goal["episodes"])
            reached = score["mean"] >= goal["score"]
    return {"seconds": elapsed_seconds, "reached": reached, "score": score}
