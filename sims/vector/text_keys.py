"""Leave the text keys of Dict observations, such as MiniGrid's mission, out of a batch."""

from collections.abc import Iterator
from typing import Any

from gymnasium import Space, spaces
from gymnasium.vector import VectorWrapper
from gymnasium.vector.utils import batch_space

from simyard.sims.common.arrays import Array


def find_text_keys(space: Space[Any], prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of each text key."""
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            if _is_text(child):
                yield f"{prefix}{key}"
            yield from find_text_keys(child, f"{prefix}{key}.")
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from find_text_keys(child, f"{prefix}{index}.")


def remove_text_keys(space: Space[Any]) -> Space[Any]:
    if not any(find_text_keys(space)):
        return space
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(remove_text_keys, space.spaces))
    assert isinstance(space, spaces.Dict)
    # A list of pairs keeps the order of the keys.
    return spaces.Dict(
        [(key, remove_text_keys(child)) for key, child in space.items() if not _is_text(child)]
    )


class DropTextKeys(VectorWrapper):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.single_observation_space = remove_text_keys(env.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def reset(self, **kwargs: Any) -> Any:
        observations, info = self.env.reset(**kwargs)
        return _select_keys(self.single_observation_space, observations), info

    def step(self, actions: Array) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        observations = _select_keys(self.single_observation_space, observations)
        return observations, rewards, terminated, truncated, info


def _is_text(space: Space[Any]) -> bool:
    """The dtype also identifies custom spaces, such as MiniGrid's `MissionSpace`."""
    return space.dtype is not None and space.dtype.kind in "US"


def _select_keys(space: Space[Any], observations: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _select_keys(child, observations[key]) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_select_keys, space.spaces, observations, strict=True))
    return observations
