"""Registers CartPole and Pendulum with observations that lack the velocities."""

import gymnasium
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation


def make_env(env_id: str, indices: list[int], **options: object) -> gymnasium.Env:
    """Return the environment `env_id`, observing only the features `indices`."""
    env = gymnasium.make(env_id, disable_env_checker=True, **options)
    space = Box(env.observation_space.low[indices], env.observation_space.high[indices])
    return TransformObservation(env, lambda observation: observation[indices], space)


for name, position_indices in {"CartPole": [0, 2], "Pendulum": [0, 1]}.items():
    gymnasium.register(
        f"{name}NoVelocity-v1",
        entry_point=f"{__name__}:make_env",
        kwargs={"env_id": f"{name}-v1", "indices": position_indices},
    )
