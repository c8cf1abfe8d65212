"""Record one small run of every kind, with its actions on saved observations.

Run it with a release's own interpreter: `python record_runs.py format-N.tar.xz`. It uses only
the public API. tests/test_released_runs.py checks the archives against the current code.
"""

import contextlib
import json
import math
import sys
import tarfile
import tempfile
from datetime import date, timedelta
from importlib.resources import files
from pathlib import Path

import gymnasium
import numpy as np

from simyard.services import evaluate, load_policy, sweep, train

EVALUATION_EPISODES = 2
OBSERVATION_COUNT = 24
INPUT_FILES = {
    "arm.urdf": files("simyard.sims.arm").joinpath("two_link.urdf").read_text(),
    "map.txt": "S..#\n.#..\n...G\n",
    "plan.txt": "*..#.*\nS..D..\n.F.#.*\n",
    "shop.txt": "3 3\n0 5 1 3 2 4\n2 2 0 6 1 1\n1 4 2 3 0 2\n",
    "passengers.csv": "time,origin,destination\n"
    + "".join(f"08:00:{5 * row:02d},{2 + row % 8},1\n" for row in range(12)),
    "prices.csv": "Date,Close\n"
    + "".join(
        f"{date(2020, 1, 1) + timedelta(days=day)},{100 + 10 * math.sin(day / 4):.2f}\n"
        for day in range(200)
    ),
}
NETWORK = {"hidden": [8], "horizon": 8, "minibatch": 16}
REPLAY = NETWORK | {"warmup": 32, "replay": 256}
ARM = {"robot": "two-link"}
HOME = {"plan": "plan.txt"}
ELEVATORS = {"minutes": 2}


def define_case(task, algorithm, algorithm_settings=None, task_settings=None, steps=128):
    return {
        "task": task,
        "algo": algorithm,
        "steps": steps,
        "settings": {"algo": algorithm_settings or {}, "task": task_settings or {}},
    }


CASES = {
    # Neural learners, and each action distribution.
    "ppo-discrete": define_case("CartPole-v1", "ppo", NETWORK),
    "ppo-continuous": define_case("Pendulum-v1", "ppo", NETWORK),
    "ppo-adam": define_case("Pendulum-v1", "ppo", NETWORK | {"optimiser": "adam"}),
    "ppo-tuple-observation": define_case("Blackjack-v1", "ppo", NETWORK),
    "ppo-mask-in-info": define_case("Taxi-v4", "ppo", NETWORK),
    "sac": define_case("Pendulum-v1", "sac", REPLAY),
    "sac-hindsight": define_case("arm-reach", "sac", REPLAY, ARM | {"sparse": True}),
    "dqn": define_case("CartPole-v1", "dqn", REPLAY),
    "dqn-discretized": define_case("Pendulum-v1", "dqn", REPLAY),
    **{name: define_case("dc-motor", name, REPLAY) for name in ("hdp", "adhdp", "dhp", "gdhp")},
    # Classical learners, and each feature encoder.
    **{
        name: define_case("cleaning-robot", name, steps=500)
        for name in (
            "q-learning",
            "sarsa",
            "actor-critic",
            "monte-carlo",
            "value-iteration",
            "q-iteration",
            "policy-iteration",
            "modified-policy-iteration",
        )
    },
    **{
        f"q-learning-{name}": define_case(
            "dc-motor", "q-learning", {"approximator": name, "cells": 4, "features": 16}, steps=500
        )
        for name in ("aggregation", "tiles", "adaptive", "coarse", "kanerva", "rbf", "polynomial")
    },
    "fitted-q": define_case("dc-motor", "fitted-q", {"cells": 4}, steps=300),
    "fitted-q-network": define_case(
        "dc-motor",
        "fitted-q",
        {"approximator": "network", "hidden": [4], "iterations": 2, "fit_steps": 3},
        steps=300,
    ),
    "lspi": define_case("dc-motor", "lspi", {"cells": 4}, steps=1000),
    "fuzzy-q-iteration": define_case("dc-motor", "fuzzy-q-iteration", {"cells": 5, "levels": 3}),
    "menace": define_case("tic-tac-toe", "menace"),
    # Each afterstate task.
    "job-shop": define_case("job-shop", "afterstate", NETWORK, {"instance": "shop.txt"}),
    "transfer-line": define_case("transfer-line", "afterstate", NETWORK, {"episode_steps": 30}),
    "inventory": define_case("inventory", "afterstate", NETWORK, {"episode_steps": 30}),
    "channels": define_case(
        "channels", "afterstate", NETWORK, {"side": 4, "channels": 14, "calls": 40, "minutes": 1}
    ),
    "broker": define_case(
        "broker", "afterstate", NETWORK, {"prices": "prices.csv", "episode_steps": 30}
    ),
    "tic-tac-toe": define_case("tic-tac-toe", "afterstate", NETWORK),
    "backgammon": define_case("backgammon", "afterstate", NETWORK),
    # File-valued settings, and learned controllers.
    "robot-file": define_case("arm-reach", "ppo", NETWORK, {"robot": "arm.urdf"}),
    "built-in-robot": define_case("arm-reach", "ppo", NETWORK),
    "arm-track": define_case("arm-track", "ppo", NETWORK, ARM),
    "arm-controller": define_case("arm-reach", "ppo", NETWORK, ARM | {"controller": "arm-track"}),
    "keeper-track": define_case("keeper-track", "ppo", NETWORK),
    "keeper-controller": define_case("goalkeeper", "ppo", NETWORK, {"controller": "keeper-track"}),
    "drive-track": define_case("drive-track", "ppo", NETWORK),
    "floor-plan": define_case("switches", "ppo", NETWORK, HOME),
    "map-file": define_case("gridworld", "q-learning", None, {"map": "map.txt"}, steps=500),
    "elevators": define_case("elevators", "ppo", NETWORK, ELEVATORS),
    "passenger-list": define_case("elevators", "ppo", NETWORK, {"passengers": "passengers.csv"}),
}
SWEEP = {
    "task": "cleaning-robot",
    "vary": {"algo.epsilon": [0.1, 0.3]},
    "seeds": 2,
    "steps": 500,
    "settings": {"eval_episodes": EVALUATION_EPISODES},
}


def encode_value(value):
    """Return an observation as JSON, with its structure and dtypes."""
    if isinstance(value, dict):
        return {"dict": {key: encode_value(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return {"tuple": [encode_value(item) for item in value]}
    array = np.asarray(value)
    return {"array": array.tolist(), "dtype": array.dtype.name}


def make_env(run):
    record = json.loads(Path(run, "run.json").read_text())
    env_ids = {spec.kwargs.get("task"): spec.id for spec in gymnasium.registry.values()}
    return gymnasium.make(env_ids.get(record["task"], record["task"]), **record["config"]["task"])


def record_actions(run, mask_in_info):
    """Return the policy's actions along an episode of random actions and its own, alternately."""
    policy = load_policy(run)
    samples = []
    with make_env(run) as env:
        env.action_space.seed(0)
        observation, info = env.reset(seed=0)
        for step in range(OBSERVATION_COUNT):
            arguments = {"observation": observation}
            if mask_in_info:
                arguments["action_mask"] = info["action_mask"]
            action = policy(**arguments)
            samples.append({"arguments": encode_value(arguments), "action": encode_value(action)})
            has_mask = mask_in_info or isinstance(observation, dict)
            if step % 2 and not has_mask:
                action = env.action_space.sample()
            observation, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                observation, info = env.reset()
    return samples


def record_case(name, case):
    settings = case["settings"] | {"eval_episodes": EVALUATION_EPISODES, "video": False}
    arguments = case | {"settings": settings, "envs": 4, "workers": 0, "seed": 1, "out": name}
    train(**arguments, progress=False)
    return {
        "train": arguments,
        "evaluation": evaluate(case["task"], Path(name), episodes=EVALUATION_EPISODES, seed=2),
        "samples": record_actions(name, mask_in_info=name == "ppo-mask-in-info"),
    }


def filter_member(member):
    """Exclude the files that simyard writes and never reads."""
    return None if member.name.endswith(("tensorboard", ".png")) else member


def record_archive(archive_path):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name, text in INPUT_FILES.items():
            Path(name).write_text(text)
        manifest = {
            "runs": {name: record_case(name, case) for name, case in CASES.items()},
            "sweep": {"arguments": SWEEP, "result": sweep(**SWEEP, out="sweep", progress=False)},
        }
        Path("manifest.json").write_text(json.dumps(manifest))
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(".", filter=filter_member)


if __name__ == "__main__":
    record_archive(Path(sys.argv[1]).resolve())
