"""The training presets of the manipulation tasks."""

from typing import Any

from simyard.sims.presets import (
    IMITATION_ALGORITHMS,
    PIXEL_CHECKPOINTS,
    PIXELS,
    PPO_DEFAULTS,
    Preset,
    make_keypoint_presets,
    make_preset,
)

# A clone that sees its own velocity learns to repeat it, and so never starts or stops.
_MOTION_FIELDS = ["speeds", "tool_velocity", "object_velocity"]
# Tool commands do not depend on these, so they would only add noise to a clone's actions.
_POSTURE_FIELDS = ["angles", "tool", "tilt", "objects"]
_PPO: dict[str, Any] = PPO_DEFAULTS | {
    "hidden": [128, 128],
    "gamma": 0.97,  # With less, the policy rushes and knocks the object away.
    "gae_lambda": 0.85,
    "minibatch": 1024,
    "epochs": 6,
    "final_std": 0.06,
}
_FINE_TUNING: dict[str, Any] = {
    "gae_lambda": 0.8,
    "minibatch": 512,
    "epochs": 4,
    "learning_rate": 0.0015,
    "actor_rate": 0.06,  # With more, it gains speed but forgets how to recover from a missed grasp.
    "initial_std": 0.08,
    "final_std": 0.015,
}


def _make_pixel_presets(dagger_steps: int) -> tuple[Preset, ...]:
    tool_control = PIXELS | {"controller": "tool"}
    return (
        PIXEL_CHECKPOINTS,
        *make_keypoint_presets({}, 2),
        # The images are relative to the tool, so the policy needs the tool's position.
        *(
            make_preset(algo, tool_control, ignore=["angles", "speeds"])
            for algo in IMITATION_ALGORITHMS
        ),
        make_preset("dagger", tool_control, critic_only=["speeds"]),
        make_preset("dagger", PIXELS, dagger_steps, minibatch=128, update_ratio=0.1, replay=30_000),
        make_preset("ppo", PIXELS, teacher="scripted"),
        make_preset("ppo+imitation", PIXELS, 2 * dagger_steps, minibatch=256, epochs=2),
    )


def _make_presets(dagger_steps: int, *overrides: Preset) -> tuple[Preset, ...]:
    """Return a task's presets. `overrides` apply to the controllers whose step is one period."""
    return (
        Preset({}, {"eval_episodes": 500, "transfer_episodes": 100, "video": True}),
        *(make_preset(algo, {}, ignore=_MOTION_FIELDS) for algo in IMITATION_ALGORITHMS),
        *(
            make_preset(algo, {"controller": "tool"}, ignore=_MOTION_FIELDS + _POSTURE_FIELDS)
            for algo in IMITATION_ALGORITHMS
        ),
        Preset({"algo": "dagger"}, {"envs": 64}),
        make_preset("dagger", {}, dagger_steps, teacher="scripted"),
        Preset({"algo": "ppo"}, {"envs": 256}),
        make_preset("ppo", {}, 1_800_000, **_PPO),
        # Feedback from the velocities makes the tool oscillate at the goal, and not come to rest.
        make_preset("ppo", {"controller": "tool"}, critic_only=_MOTION_FIELDS),
        Preset({"algo": "ppo+imitation"}, {"envs": 128}),
        make_preset("ppo+imitation", {}, 150_000 + dagger_steps, **_FINE_TUNING),
        *overrides,
        # A step is then a whole skill, which lasts for many periods.
        *(
            preset
            for controller in ("skills", "learned")
            for preset in (
                make_preset(
                    "dagger", {"controller": controller}, 8000, horizon=4, update_ratio=0.25
                ),
                make_preset("ppo", {"controller": controller}, 100_000),
                make_preset("ppo+imitation", {"controller": controller}, 50_000),
            )
        ),
    )


PUSH_PRESETS = _make_presets(200_000, *_make_pixel_presets(120_000))
PICK_PRESETS = _make_presets(
    100_000,
    make_preset("dagger", {"robot": "panda", "controller": "tool"}, 50_000),
    *_make_pixel_presets(80_000),
)
STACK_PRESETS = _make_presets(
    80_000,
    make_preset("dagger", {"blocks": 3}, 160_000),
    make_preset("dagger", {"blocks": 4}, 240_000),
    *_make_pixel_presets(200_000),
    *make_keypoint_presets({"blocks": 3}, 3),
    *make_keypoint_presets({"blocks": 4}, 4),
)
SKILLS_PRESETS = _make_presets(200_000)
