"""Each autoreset mode of `make_vec`, against Gymnasium's SyncVectorEnv of single environments."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics
from small_tasks import SMALL_SETTINGS

from simyard.services import InputError
from simyard.services.tasks.registry import TASKS

SEEDS = [3, 4, 5]
# Their episodes differ in length, and they draw random numbers at resets and in steps.
CASES = {
    "arm-reach": {"episode_seconds": 0.4, "noise": 0.01, "history": 1, "controller": "pid"},
    "switches": SMALL_SETTINGS["switches"],
    "tic-tac-toe": {},
}


def make_env_pair(name, mode, **settings):
    env_id = TASKS[name].gym_id
    settings = CASES[name] | settings
    return (
        gymnasium.make_vec(env_id, len(SEEDS), autoreset_mode=mode, **settings),
        gymnasium.make_vec(env_id, len(SEEDS), "sync", {"autoreset_mode": mode}, **settings),
    )


def record_steps(envs, step_count=40):
    """Return each step's observations, rewards, done flags, successes and frames."""
    mode = envs.metadata["autoreset_mode"]
    envs.action_space.seed(0)
    with closing(envs):
        steps = [envs.reset(seed=SEEDS)[0]]
        for _ in range(step_count):
            *step, info = envs.step(envs.action_space.sample())
            done = step[2] | step[3]
            final_info = info.get("final_info", info)
            step += [
                info.get("_duration", np.zeros_like(done)),
                np.where(done, final_info.get("success", 0), 0),
            ]
            if "episode" in info:
                step += [info["episode"]["r"], info["episode"]["l"]]
            if envs.render_mode:
                step.append(envs.render())
            if mode is AutoresetMode.SAME_STEP and done.any():
                step.append(list(info["final_obs"][done]))
            if mode is AutoresetMode.DISABLED and done.any():
                step.append(envs.reset(options={"reset_mask": done})[0])
            steps.append(step)
    assert sum(step[2].sum() + step[3].sum() for step in steps[1:]) >= len(SEEDS)
    return steps


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", CASES)
def test_mode_matches_sync_vector_env(name, mode):
    actual, expected = map(record_steps, make_env_pair(name, mode))
    np.testing.assert_equal(actual, expected)


def test_gymnasium_wrappers_accept_next_step_mode():
    actual, expected = (
        record_steps(RecordEpisodeStatistics(NormalizeObservation(envs)))
        for envs in make_env_pair("arm-reach", AutoresetMode.NEXT_STEP)
    )
    np.testing.assert_equal(actual, expected)


def test_next_step_mode_renders_final_frames():
    pair = make_env_pair("arm-reach", "NextStep", robot="two-link", render_mode="rgb_array")
    actual, expected = (record_steps(envs, step_count=10) for envs in pair)
    np.testing.assert_equal(actual, expected)


def test_unknown_mode_lists_the_choices():
    with pytest.raises(InputError, match="NextStep, SameStep, Disabled"):
        gymnasium.make_vec("simyard/TicTacToe-v0", 2, autoreset_mode="later")
