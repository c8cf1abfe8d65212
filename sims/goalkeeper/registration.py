"""The controllers, agents and training presets of the goalkeeper's tasks."""

from simyard.sims.presets import (
    OFF_POLICY_DEFAULTS,
    PIXEL_ALGORITHM,
    PIXEL_CHECKPOINTS,
    PIXELS,
    PPO_DEFAULTS,
    Preset,
    make_keypoint_presets,
    make_preset,
)
from simyard.sims.task_spec import DIRECT_CONTROLLER, TaskSpec

_GOALKEEPER_PRESETS = (
    Preset({}, {"eval_episodes": 1000, "video": True}),
    make_preset(
        "ppo", {}, 1_200_000, **PPO_DEFAULTS | {"horizon": 32, "gae_lambda": 0.85}, final_std=0.05
    ),
    make_preset("sac", {}, 800_000, **OFF_POLICY_DEFAULTS, entropy_target=-2.0),
    make_preset("dqn", {}, 400_000, **OFF_POLICY_DEFAULTS, levels=21),
    PIXEL_CHECKPOINTS,
    *make_keypoint_presets({}, 2),
    make_preset(
        "dagger",
        PIXELS,
        200_000,
        teacher="intercept",
        minibatch=64,
        update_ratio=0.1,
        replay=20_000,
    ),
    make_preset(
        "ppo", PIXELS, teacher="intercept", hidden=[128, 128], horizon=16, minibatch=128, epochs=2
    ),
    make_preset("ppo+imitation", PIXELS, 400_000, actor_rate=0.1, critic_warmup=20_000),
)
_KEEPER_TRACK_PRESETS = (make_preset("ppo", {}, 300_000, **PPO_DEFAULTS, gamma=0.9, final_std=0.1),)

TASKS = {
    "goalkeeper": TaskSpec(
        world="simyard.sims.goalkeeper.task:Goalkeeper",
        gym_id="simyard/Goalkeeper-v0",
        summary="A motor-driven keeper stops shots that it sees through a camera",
        controllers={
            "servo": "simyard.controllers.low_level.keeper:KeeperServo",
            "volts": DIRECT_CONTROLLER,
        },
        learned_controller=(
            "keeper-track",
            "simyard.controllers.low_level.keeper:LearnedKeeperController",
        ),
        agents={
            "intercept": "simyard.controllers.planners.keeper:InterceptKeeper",
            "follow": "simyard.controllers.planners.keeper:FollowKeeper",
            "still": "simyard.controllers.planners.keeper:StillKeeper",
        },
        default_algorithm="sac",
        conditional_algorithms=PIXEL_ALGORITHM,
        presets=_GOALKEEPER_PRESETS,
        robustness={"delay": (4, 6), "dropped": (0.4,), "noise": (0.1,), "shot_speed": (4.0,)},
        video_episodes=6,
    ),
    "keeper-track": TaskSpec(
        world="simyard.sims.goalkeeper.tracking_task:KeeperTrack",
        gym_id="simyard/KeeperTrack-v0",
        summary="Go to commanded positions with volts. Its run is a controller for goalkeeper",
        presets=_KEEPER_TRACK_PRESETS,
    ),
}
