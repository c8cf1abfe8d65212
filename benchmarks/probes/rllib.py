"""RLlib's PPO and APPO, on a Ray instance with simyard's guard against outbound connections."""

import json
import time
from pathlib import Path

import gymnasium

from benchmarks.probes.sleep_env import SleepEnv
from simyard.cluster.runtime.session import open_session


def configure(make_env, asynchronous: bool = False):
    from ray.rllib.algorithms.appo import APPOConfig
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.tune import register_env

    register_env("timed", lambda _: make_env())
    return (
        (APPOConfig() if asynchronous else PPOConfig())
        .environment("timed", disable_env_checking=True)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
    )


def measure_rate(task: str, runner_count: int, num_envs: int, sizes: dict, seconds: float) -> float:
    """Return training steps per second, after the first iteration."""
    with open_session():
        config = configure(lambda: gymnasium.make(task, disable_env_checker=True))
        config.env_runners(
            num_env_runners=runner_count, num_envs_per_env_runner=num_envs // max(runner_count, 1)
        )
        if task in gymnasium.registry and gymnasium.spec(task).vector_entry_point:
            config.environment(task).env_runners(gym_env_vectorize_mode="vector_entry_point")
        config.training(
            train_batch_size_per_learner=sizes["batch"],
            minibatch_size=sizes["minibatch"],
            num_epochs=sizes["epochs"],
        )
        algorithm = config.build_algo()
        start_steps = steps = algorithm.train()["num_env_steps_sampled_lifetime"]
        start_time = time.perf_counter()
        while (elapsed_seconds := time.perf_counter() - start_time) < seconds:
            steps = algorithm.train()["num_env_steps_sampled_lifetime"]
        return (steps - start_steps) / elapsed_seconds


def train_sleep_env(workers, num_envs, horizon, asynchronous, task_settings, metrics_file) -> None:
    """Append the step count to `metrics_file` after each iteration, until killed."""
    batch_size = num_envs * horizon
    with open_session():
        config = configure(lambda: SleepEnv(**task_settings), asynchronous)
        config.env_runners(
            num_env_runners=workers,
            num_envs_per_env_runner=num_envs // workers,
            num_cpus_per_env_runner=0.02,
            rollout_fragment_length=horizon,
        )
        config.training(train_batch_size_per_learner=batch_size)
        config.reporting(min_time_s_per_iteration=1)
        if not asynchronous:
            config.training(minibatch_size=min(batch_size, 512), num_epochs=8)
        algorithm = config.build_algo()
        while True:
            runner_metrics = algorithm.train().get("env_runners", {})
            steps = float(runner_metrics.get("num_env_steps_sampled_lifetime", 0))
            with Path(metrics_file).open("a") as log:
                log.write(json.dumps({"steps": steps, "seconds": time.time()}) + "\n")
