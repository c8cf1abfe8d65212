"""`arm-reach` and the goalkeeper: rates, success and time, beside the release and the peers."""

import re
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.cases.learning import measure_time_to_score
from benchmarks.commands import (
    CURRENT,
    RELEASE,
    get_success,
    run_command,
    run_interleaved,
    run_probe,
    run_simyard,
    run_training,
    to_cell,
    train_temporary_run,
    warm_caches,
)
from benchmarks.probes.rates import measure_call_rate, measure_step_rate
from benchmarks.runner import Row, Table
from simyard.services import compare

ARM_REACH_ID = "simyard/ArmReach-v0"
SENSORS_EXAMPLE = "examples/drive_mujoco_robot.py"


def make_flags(**task_settings: object) -> list[str]:
    return [f"--set=task.{key}={value}" for key, value in task_settings.items()]


def summarize_training(result: dict) -> Row:
    row = {"Success, %": get_success(result["eval"])}
    if result.get("transfer"):
        row["In the other engine, %"] = get_success(result["transfer"])
    return row | {"Whole command, s": result["command_seconds"]}


def measure_training(seed: int, task: str, *flags: str) -> Row:
    warm_caches(task, *flags)
    return summarize_training(run_training(seed, task, *flags))


def measure_beside_release(seed: int) -> Row:
    for venv in (CURRENT, RELEASE):
        warm_caches("arm-reach", venv=venv)
    trainings = (partial(run_training, seed, "arm-reach", venv=venv) for venv in (CURRENT, RELEASE))
    result, release_result = run_interleaved(seed, *trainings)
    return summarize_training(result) | {
        "Release: success, %": get_success(release_result["eval"]),
        "Release: s": release_result["command_seconds"],
        "Ratio": release_result["command_seconds"] / result["command_seconds"],
    }


def measure_rates_beside_release(seed: int, num_envs: int | None) -> Row:
    arguments = "rates.measure_step_rate", seed, ARM_REACH_ID, num_envs, {}
    probes = (partial(run_probe, venv, *arguments) for venv in (CURRENT, RELEASE))
    (rate, _), (release_rate, _) = run_interleaved(seed, *probes)
    return {"Steps/s": rate, "Release": release_rate, "Ratio": rate / release_rate}


def measure_controller_rate(seed: int, controller: str) -> Row:
    return {
        f"`{engine}`, steps/s": measure_step_rate(
            seed, ARM_REACH_ID, 64, {"controller": controller, "engine": engine}
        )[0]
        for engine in ("mujoco", "pybullet")
    }


def measure_exported_policy(seed: int, robot_file: Path) -> Row:
    """Train on `robot_file`, export with `--sensors`, and score the graph with the example."""
    with train_temporary_run(seed, "arm-reach", *make_flags(robot=robot_file)) as result:
        graph = Path(result["run"], "sensors.onnx")
        run_simyard("export", result["run"], "--sensors", "--out", graph)
        text = run_command(CURRENT / "python", SENSORS_EXAMPLE, graph, robot_file)
    success_percent = 100 * float(re.search(r"success: (\S+)", text)[1])
    return {"In simyard, %": get_success(result["eval"]), "In the example, %": success_percent}


def measure_classical_agent(seed: int, task: str, agent: str, episodes: int, *flags: str) -> Row:
    flags += f"--agent={agent}", f"--episodes={episodes}", f"--seed={seed}"
    return {"Episodes": episodes, "Success, %": get_success(run_simyard("eval", task, *flags))}


def measure_keeper(seed: int, *flags: str) -> Row:
    with train_temporary_run(seed, "goalkeeper", *flags) as result:
        comparison = compare("goalkeeper", ["intercept", result["run"]], episodes=4000, seed=seed)
    _, learned = comparison["agents"].values()
    return {
        "Success, %": get_success(learned),
        "Paired difference from `intercept`": to_cell(learned["difference"]["success"], 100),
        "Whole command, s": result["command_seconds"],
    }


def measure_camera(seed: int) -> Row:
    import pybullet

    from simyard.sims.goalkeeper.camera import OVERHEAD_CAMERA, CameraSensor

    sensor = CameraSensor(64, 0.04)
    indices = np.arange(64)
    balls = np.random.default_rng(seed).uniform((0.2, -0.3, 0.02), (1.3, 0.3, 0.02), (64, 3))

    def capture_and_detect() -> None:
        sensor.capture_frames(indices, balls, balls[:, 1], indices / 64)
        sensor.locate_ball(indices)

    rate = 64 * measure_call_rate(capture_and_detect, 1)
    client = {"physicsClientId": pybullet.connect(pybullet.DIRECT)}
    floor = pybullet.createVisualShape(pybullet.GEOM_BOX, halfExtents=(1.5, 1, 0.001), **client)
    ball = pybullet.createVisualShape(pybullet.GEOM_SPHERE, radius=0.02, **client)
    for shape in (floor, ball):
        pybullet.createMultiBody(baseVisualShapeIndex=shape, basePosition=balls[0], **client)
    width, height = OVERHEAD_CAMERA.size
    view = pybullet.computeViewMatrix(OVERHEAD_CAMERA.eye, OVERHEAD_CAMERA.target, (0, 1, 0))
    lens = pybullet.computeProjectionMatrixFOV(OVERHEAD_CAMERA.fov_degrees, width / height, 0.1, 9)
    render = partial(pybullet.getCameraImage, width, height, view, lens, **client)
    pybullet_rate = measure_call_rate(render, 1)
    pybullet.disconnect(**client)
    return {"Frames/s": rate, "`getCameraImage`": pybullet_rate, "Ratio": rate / pybullet_rate}


def tune_intercept(seed: int) -> list[Row]:
    from simyard.controllers.planners.keeper import InterceptKeeper

    grid = {"restitution": (0.7, 0.8, 0.9, 1.0), "velocity_std_scale": (0.5, 0.8, 2.0)}
    candidates = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    agents = {str(each): type("Candidate", (InterceptKeeper,), each) for each in candidates}
    results = compare("goalkeeper", agents, episodes=3000, seed=seed)["agents"].values()
    return [
        constants | {"Success, %": get_success(result)}
        for constants, result in zip(candidates, results, strict=True)
    ]


def find_robot_files(paths: list[Path]) -> list[Path]:
    """Expand directories. Their scenes and MJX variants repeat another file's robot."""
    files = []
    for path in paths:
        found = [
            file
            for file in sorted(path.rglob("*") if path.is_dir() else [])
            if file.suffix in (".urdf", ".xacro", ".xml") and not re.match("scene|mjx_", file.name)
        ]
        files += found if path.is_dir() else [path]
    names = [file.name for file in files]
    if duplicates := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"a case is named after its file, but --robots repeats {duplicates}")
    return files


def make_robot_cases(task: str, robots: list[str | Path]) -> dict[str, tuple]:
    return {Path(robot).name: (task, *make_flags(robot=robot)) for robot in robots}


HARD_CASES = {
    "obstacles": make_flags(obstacles=3),
    "orientation": make_flags(orientation="true"),
    "raw": make_flags(features="raw"),
    "torque": make_flags(controller="torque"),
    "randomized": make_flags(mass_spread=0.3, friction=0.1, latency=0.05, noise=0.002),
    "randomized-strongly": make_flags(mass_spread=0.3, friction=0.1, latency=0.15, noise=0.01),
}
LEARNER_CASES = {
    "async": ("arm-reach", "--async"),
    "sac": ("arm-reach", "--algo=sac"),
    "dqn": ("arm-reach", "--algo=dqn", *make_flags(robot="two-link")),
    "hindsight": ("arm-reach", "--algo=sac", *make_flags(robot="two-link", sparse="true")),
}
ARM_AGENT_CASES = {
    "ik": ("arm-reach", "ik", 1000),
    "ik-orientation": ("arm-reach", "ik", 1000, *HARD_CASES["orientation"]),
    "ik-obstacles": ("arm-reach", "ik", 1000, *HARD_CASES["obstacles"]),
    "reactive-obstacles": ("arm-reach", "reactive", 1000, *HARD_CASES["obstacles"]),
    "rrt-obstacles": ("arm-reach", "rrt", 1000, *HARD_CASES["obstacles"]),
}
KEEPER_CASES = {
    "default": (),
    "volts": tuple(make_flags(controller="volts")),
    "ppo": ("--algo=ppo",),
    "dqn": ("--algo=dqn",),
}
KEEPER_AGENT_CASES = {name: ("goalkeeper", name, 4000) for name in ("intercept", "follow", "still")}
PEER_GOAL = {"metric": "success", "score": 0.99, "episodes": 500}
PEER_GOAL |= {"interval_seconds": 1.5, "timeout_seconds": 90}
PEER_RECIPE = {
    "algorithm": "PPO",
    "envs": 256,
    "normalize": True,
    "n_steps": 8,
    "batch_size": 1024,
    "n_epochs": 4,
    "learning_rate": 4e-3,
    "decay_steps": 400_000,
    "gamma": 0.9,
    "gae_lambda": 0.6,
    "policy_kwargs": {"net_arch": {"pi": [64, 64], "vf": [64, 64]}, "log_std_init": -1.7},
}


def define_tables(files: list[Path]) -> list[Table]:
    rate_cases = {"make": (None,), "make_vec-64": (64,), "make_vec-256": (256,)}
    controllers = "servo", "pid", "computed-torque", "operational-space", "torque"
    peer_case = ["arm-reach"], PEER_GOAL, {"": PEER_RECIPE}
    hard_cases = {name: ("arm-reach", *flags) for name, flags in HARD_CASES.items()}
    arm_cases = make_robot_cases("arm-reach", ["iiwa", "panda", "xarm6", "two-link", *files])
    export_cases = {file.name: (file,) for file in files if file.suffix == ".xml"}
    return [
        Table("arm-reach", measure_beside_release, {"all": ()}, tier=1),
        Table("arm-rates", measure_rates_beside_release, rate_cases, tier=1, seed_count=3),
        Table("arm-controllers", measure_controller_rate, {name: (name,) for name in controllers}),
        Table("arm-peers", measure_time_to_score, {"all": peer_case}, seed_count=3),
        Table("arm-hard", measure_training, hard_cases, seed_count=3),
        Table("arms", measure_training, arm_cases),
        Table("arm-export", measure_exported_policy, export_cases),
        Table("arm-learners", measure_training, LEARNER_CASES),
        Table("arm-agents", measure_classical_agent, ARM_AGENT_CASES),
        Table("keeper", measure_keeper, KEEPER_CASES),
        Table("keeper-agents", measure_classical_agent, KEEPER_AGENT_CASES),
        Table("camera", measure_camera, {"all": ()}, tier=1),
        Table("tune-intercept", tune_intercept, {"all": ()}, first_seed=77),
    ]
