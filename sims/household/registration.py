"""The controllers, agents and training presets of the household robot's tasks."""

from simyard.sims.presets import PPO_DEFAULTS, Preset, make_preset
from simyard.sims.task_spec import CalibrationSpec, TaskSpec

_SWITCHES_PRESETS = (
    Preset({}, {"eval_episodes": 200, "video": True}),
    *(Preset({"algo": name}, {"task": {"view": "belief"}}) for name in ("ppo", "dqn")),
    *(
        make_preset(name, {"view": "belief"}, gamma=0.999, critic_only=["switches"])
        for name in ("ppo", "dqn")
    ),
    make_preset("ppo", {}, horizon=32, minibatch=2048, epochs=2, gae_lambda=0.9),
    *(Preset({"algo": name}, {"task": {"view": "table"}}) for name in ("q-learning", "sarsa")),
    make_preset("q-learning", {}, epsilon=0.2, exploration_end=0.5, rate_end=0.01),
    # One command in the physics simulation costs as much as 50,000 on the grid.
    Preset({}, {"seconds": 180}),
    Preset({"controller": "grid"}, {"steps": 10**7, "envs": 512}),
    Preset({"controller": "grid", "view": "table"}, {"steps": 2 * 10**7}),
    # With hidden switches, tabular values are noisy, and an undiscounted policy would loop.
    Preset({"view": "table", "observed": False}, {"algo": {"gamma": 0.97}}),
    Preset({"controller": "grid", "view": "table", "observed": True}, {"envs": 1}),
)
_DRIVE_TRACK_PRESETS = (
    make_preset(
        "ppo", {}, 200_000, **PPO_DEFAULTS | {"gae_lambda": 0.8}, gamma=0.95, final_std=0.1
    ),
)

TASKS = {
    "switches": TaskSpec(
        world="simyard.sims.household.task:Switches",
        gym_id="simyard/Switches-v0",
        summary="A household robot finds the switches that were left on, and turns them off",
        controllers={
            "grid": "simyard.controllers.low_level.household:GridController",
            "physical": "simyard.controllers.low_level.household:Skills",
        },
        learned_controller=(
            "drive-track",
            "simyard.controllers.low_level.household:LearnedDrivingSkills",
        ),
        agents={
            "patrol": "simyard.controllers.planners.household.agents:Patrol",
            "optimal": "simyard.controllers.planners.household.agents:Optimal",
            "qmdp": "simyard.controllers.planners.household.agents:QMDP",
            "aems2": "simyard.controllers.planners.household.agents:AEMS2",
        },
        suggested_algorithms=("q-learning", "sarsa", "dqn"),
        default_num_envs=64,
        presets=_SWITCHES_PRESETS,
        robustness={"slip": (0.2,), "flip_failure": (0.5,), "sensor_range": (1.0,)},
        video_episodes=1,
        calibration=CalibrationSpec("patrol", "physical"),
    ),
    "drive-track": TaskSpec(
        world="simyard.sims.household.drive_task:DriveTrack",
        gym_id="simyard/DriveTrack-v0",
        summary="Drive straight to nearby points. Its run is a controller for switches",
        presets=_DRIVE_TRACK_PRESETS,
    ),
}
