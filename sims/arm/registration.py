"""The controllers, agents and training presets of the arm's tasks."""

from typing import Any

from simyard.sims.presets import (
    IMITATION_ALGORITHMS,
    OFF_POLICY_DEFAULTS,
    PPO_DEFAULTS,
    Preset,
    make_preset,
)
from simyard.sims.task_spec import DEEP_RL_ALGORITHMS, DIRECT_CONTROLLER, TaskSpec

# The arm tasks train in short runs, with the small networks that low-dimensional tasks get.
_ARM_PPO = PPO_DEFAULTS | {"hidden": [64, 64], "weight_decay": 0.0}

_ARM_CLONE: dict[str, Any] = {"hidden": [64, 64], "weight_decay": 1.0}
_TEACHABLE = {"controller": "servo", "features": "kinematic", "avoidance": True, "sparse": False}
_MOTION_FIELDS = ["speeds", "tool_velocity"]

_ARM_REACH_PRESETS = (
    Preset({}, {"eval_episodes": 500, "video": True}),
    # No sensor measures the clearances, so a policy that read them could not be deployed.
    *(make_preset(algo, {"obstacles": 0}, critic_only=["room"]) for algo in DEEP_RL_ALGORITHMS),
    # A clone that sees its own velocity learns to repeat it, and so never starts or stops.
    *(make_preset(algo, {}, ignore=_MOTION_FIELDS) for algo in IMITATION_ALGORITHMS),
    *(
        make_preset(algo, {"obstacles": 0}, ignore=[*_MOTION_FIELDS, "room"])
        for algo in IMITATION_ALGORITHMS
    ),
    make_preset("dagger", {}, 150_000, teacher="ik", **_ARM_CLONE, update_ratio=0.02),
    # A demonstration's joint target is partly random, and must not be memorized.
    make_preset("bc", {}, 500_000, **_ARM_CLONE | {"weight_decay": 4.0}),
    make_preset(
        "ppo",
        {},
        270_000,
        **_ARM_PPO | {"learning_rate": 0.002},
        epochs=5,
        gamma=0.96,
        final_std=0.015,
    ),
    # The two-link arm's weak motors make it hard to stop, and its steps are cheap.
    make_preset("ppo", {"robot": "two-link"}, 900_000),
    make_preset("ppo", {"latency": True}, 600_000),
    make_preset("ppo", {"noise": True}, 600_000),
    make_preset("ppo", {"orientation": True}, 1_000_000, hidden=[128, 128]),
    make_preset("ppo", {"obstacles": True}, 1_500_000),
    make_preset("ppo", {"features": "raw"}, 1_200_000, hidden=[128, 128], epochs=4, gamma=0.94),
    make_preset(
        "ppo",
        {"controller": "torque"},
        3_500_000,
        hidden=[96, 96],
        minibatch=1024,
        weight_decay=0.05,
        gamma=0.94,
        gae_lambda=0.7,
        initial_std=0.3,
        final_std=0.02,
    ),
    Preset({"algo": "ppo", "controller": "torque"}, {"envs": 256}),
    # From scratch, PPO jitters under noise, strands the wrist at its limits, and hits obstacles.
    make_preset("ppo", {"noise": True, **_TEACHABLE}, teacher="reactive"),
    make_preset("ppo", {"orientation": True, **_TEACHABLE}, teacher="ik"),
    make_preset("ppo", {"obstacles": True, **_TEACHABLE}, teacher="reactive"),
    make_preset("ppo+imitation", {"obstacles": True}, 300_000, actor_rate=0.015, final_std=0.05),
    # Exploration masks the jitter that sensor noise causes, so PPO would unlearn the low gain.
    make_preset(
        "ppo+imitation",
        {"noise": True},
        600_000,
        imitation_steps=300_000,
        actor_rate=0.002,
        final_std=0.05,
    ),
    make_preset(
        "ppo+imitation",
        {"orientation": True},
        1_600_000,
        imitation_steps=800_000,
        actor_rate=0.05,
        initial_std=0.05,
        final_std=0.01,
    ),
    make_preset(
        "sac", {}, 400_000, **OFF_POLICY_DEFAULTS, gamma=0.95, entropy_target=-2.0, weight_decay=0.0
    ),
    make_preset("sac", {"sparse": True}, 600_000, entropy_target=-4.0, optimiser="muon"),
    make_preset("dqn", {}, 400_000, **OFF_POLICY_DEFAULTS, gamma=0.9, levels=21),
)
_ARM_TRACK_PRESETS = (
    make_preset("ppo", {}, 1_500_000, **_ARM_PPO, gamma=0.85, initial_std=0.2, final_std=0.01),
)
_STORED_SETTINGS = {
    "robot": "simyard.sims.arm.stored_settings:RobotHooks",
    "xacro_args": "simyard.sims.arm.stored_settings:XacroArgsHooks",
}

TASKS = {
    "arm-reach": TaskSpec(
        world="simyard.sims.arm.reach.task:ArmReach",
        gym_id="simyard/ArmReach-v0",
        summary="A robot arm, built in or from your file, brings its tool to a goal and holds it",
        controllers={
            "servo": "simyard.controllers.low_level.joint_space:VelocityServo",
            "pid": "simyard.controllers.low_level.joint_space:PID",
            "computed-torque": "simyard.controllers.low_level.joint_space:ComputedTorque",
            "operational-space": "simyard.controllers.low_level.operational_space:OperationalSpace",
            "torque": DIRECT_CONTROLLER,
        },
        learned_controller=(
            "arm-track",
            "simyard.controllers.low_level.joint_space:LearnedTorqueController",
        ),
        agents={
            "ik": "simyard.controllers.planners.arm.ik:InverseKinematics",
            "reactive": "simyard.controllers.planners.arm.reactive:Reactive",
            "rrt": "simyard.controllers.planners.arm.rrt:RRT",
        },
        presets=_ARM_REACH_PRESETS,
        sensor_graph="simyard.controllers.policies.onnx.arm_reach:ArmReachSensorGraph",
        transfer_setting="engine",
        stored_settings=_STORED_SETTINGS,
        robustness={
            "mass_spread": (0.3,),
            "friction": (0.1,),
            "latency": (0.05, 0.15),
            "noise": (0.002, 0.01),
        },
    ),
    "arm-track": TaskSpec(
        world="simyard.sims.arm.tracking_task:ArmTrack",
        gym_id="simyard/ArmTrack-v0",
        summary="Follow speed commands with torques. Its run is a controller for arm-reach",
        presets=_ARM_TRACK_PRESETS,
        transfer_setting="engine",
        stored_settings=_STORED_SETTINGS,
        robustness={"mass_spread": (0.3,), "friction": (0.1,)},
    ),
}
