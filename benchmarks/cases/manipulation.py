"""Pushing, picking and stacking, beside their planner and panda-gym."""

from functools import partial
from pathlib import Path

from benchmarks.cases.robots import (
    make_flags,
    make_robot_cases,
    measure_classical_agent,
    measure_training,
)
from benchmarks.commands import (
    CURRENT,
    PEERS,
    get_success,
    run_interleaved,
    run_probe,
    run_simyard,
    to_cell,
    train_temporary_run,
)
from benchmarks.runner import Row, Table

EPISODE_COUNT = 500
RANDOMIZATION_FLAGS = make_flags(
    object_size_spread=0.2, object_mass_spread=0.5, object_friction_spread=0.3, mass_spread=0.2
)
TRAINING_CASES = {
    "pick": ("arm-pick",),
    "push": ("arm-push",),
    "stack": ("arm-stack",),
    "pick-ppo": ("arm-pick", "--algo=ppo"),
    "pick-randomized": (
        "arm-pick",
        *RANDOMIZATION_FLAGS,
        f"--set=transfer_episodes={EPISODE_COUNT}",
    ),
}
PIXEL_CASES = {task: (task, *make_flags(sensing="pixels")) for task in ("goalkeeper", "arm-pick")}
EXAMPLE_CASES = {
    "moving-goal": ("examples.moving_goal:MovingGoal",),
    "quadruped": ("examples.quadruped:Quadruped",),
}
PLANNER_CASES = {
    "stack-4": ("arm-stack", "scripted", EPISODE_COUNT, *make_flags(blocks=4, controller="skills"))
}
# The zoo's settings for panda-gym. Its step budget is ZOO_STEPS.
ZOO_RECIPE = {
    "algorithm": "TQC",
    "envs": 1,
    "threads": 2,
    "batch_size": 2048,
    "gamma": 0.95,
    "learning_rate": 1e-3,
    "tau": 0.05,
    "policy_kwargs": {"net_arch": [512, 512, 512], "n_critics": 2},
}
ZOO_STEPS = 1_000_000


def measure_pick_arm(seed: int, task: str, *flags: str) -> Row:
    scripted = measure_classical_agent(seed, task, "scripted", EPISODE_COUNT, *flags)
    return measure_training(seed, task, *flags) | {"`scripted`, %": scripted["Success, %"]}


def measure_fine_tuning(seed: int, task: str) -> list[Row]:
    with train_temporary_run(seed, task, "--algo=ppo", "--teacher=scripted") as result:
        flags = "--agent=scripted", "--agent", result["run"], f"--episodes={EPISODE_COUNT}"
        agents = run_simyard("compare", task, *flags, f"--seed={seed}")["agents"]
    return [
        {
            "Agent": name,
            "Success, %": get_success(scores),
            "Time to finish, s": to_cell(scores["metrics"]["time"]),
        }
        for name, scores in zip(("`scripted`", "Fine-tuned"), agents.values(), strict=True)
    ]


def measure_rates_beside_panda_gym(seed: int) -> Row:
    function = "rates.measure_step_rate", seed
    (_, single_rate), (_, vector_rate), (_, peer_rate) = run_interleaved(
        seed,
        partial(run_probe, CURRENT, *function, "simyard/ArmPick-v0", None, {}),
        partial(run_probe, CURRENT, *function, "simyard/ArmPick-v0", 64, {}),
        partial(run_probe, PEERS, *function, "panda_gym:PandaPickAndPlace-v3", None, {}),
    )
    return {
        "`make`": single_rate,
        "`make_vec` of 64": vector_rate,
        "panda-gym": peer_rate,
        "Ratio, single": single_rate / peer_rate,
        "Ratio, vector": vector_rate / peer_rate,
    }


def measure_zoo_recipe(seed: int, library: str) -> Row:
    # The warm-up's two chunks pass the first episode and the 100 steps before learning starts.
    arguments = library, "panda_gym:PandaPickAndPlace-v3", ZOO_RECIPE, 55, 10
    rate = run_probe(PEERS, "baselines.measure_rate", seed, *arguments)
    return {"Steps/s": rate, "Hours, extrapolated": ZOO_STEPS / rate / 3600}


def define_tables(robot_files: list[Path], gripper: Path | None) -> list[Table]:
    arm_cases = make_robot_cases("arm-pick", ["xarm6", *robot_files])
    if gripper:
        arm_cases = {
            f"{file.name}+{gripper.name}": ("arm-pick", *make_flags(robot=file, gripper=gripper))
            for file in robot_files
        }
    return [
        Table("panda-rates", measure_rates_beside_panda_gym, {"all": ()}, tier=1, seed_count=3),
        Table("manipulation", measure_training, TRAINING_CASES, seed_count=3),
        Table("pixels", measure_training, PIXEL_CASES, seed_count=3),
        Table("manipulation-planner", measure_classical_agent, PLANNER_CASES),
        Table("pick-arms", measure_pick_arm, arm_cases),
        Table("fine-tuning", measure_fine_tuning, {"pick": ("arm-pick",)}),
        Table("example-tasks", measure_training, EXAMPLE_CASES, seed_count=3),
        Table("panda-zoo", measure_zoo_recipe, {name: (name,) for name in ("sb3_contrib", "sbx")}),
    ]
