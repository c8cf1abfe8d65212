"""Conditional training defaults, which each task's `registration` module declares."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Preset(NamedTuple):
    """Conditional default settings. All of a task's presets that apply are merged in order."""

    when: Mapping[str, Any]
    """The `algo` and task settings that must match. True matches any value but 0 or false."""
    values: Mapping[str, Any]
    """The default settings, structured like a config file."""

    def applies_to(self, settings: Mapping[str, Any]) -> bool:
        return all(
            bool(settings[key]) if expected is True else settings[key] == expected
            for key, expected in self.when.items()
        )


def make_preset(algo: str, when: Mapping[str, Any], steps: int = 0, **values: Any) -> Preset:
    """Return default `steps` and `algo.*` `values`, for `algo` with the task settings `when`."""
    return Preset({"algo": algo, **when}, {"algo": values} | ({"steps": steps} if steps else {}))


IMITATION_ALGORITHMS = "dagger", "bc"
PPO_DEFAULTS: dict[str, Any] = {"horizon": 16, "learning_rate": 0.001, "gae_lambda": 0.6}
OFF_POLICY_DEFAULTS = {"horizon": 4, "update_ratio": 0.0625, "warmup": 10_000}

PIXELS = {"sensing": "pixels"}
PIXEL_ALGORITHM = {("sensing", "pixels"): "ppo"}
"""With its default teacher, PPO distills the teacher into the policy, and then fine-tunes it."""
# A checkpoint holds the stored frames, so it takes seconds to write.
PIXEL_CHECKPOINTS = Preset(PIXELS, {"checkpoint_seconds": 120})


def make_keypoint_presets(when: Mapping[str, Any], count: int) -> list[Preset]:
    """Return the presets that select the keypoints encoder, with pixels and the settings `when`."""
    return [
        make_preset(algo, {**PIXELS, **when}, encoder="keypoints", keypoints=count)
        for algo in ("ppo", "sac", "dqn", *IMITATION_ALGORITHMS)
    ]


# Values propagate one update at a time, so many small updates beat a few large ones.
FREQUENT_UPDATES = Preset(
    {"algo": "afterstate"}, {"envs": 128, "algo": {"horizon": 16, "optimiser": "muon"}}
)
