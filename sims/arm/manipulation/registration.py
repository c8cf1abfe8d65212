"""The controllers and agents of the manipulation tasks."""

from functools import partial

from simyard.sims.arm.manipulation import presets
from simyard.sims.presets import PIXEL_ALGORITHM
from simyard.sims.task_spec import DIRECT_CONTROLLER, TaskSpec

_CONTROLLER_PACKAGE = "simyard.controllers.low_level.manipulation"
_TOOL_CONTROLLER = {"tool": f"{_CONTROLLER_PACKAGE}.tool_velocity:ToolVelocity"}
_make_task = partial(
    TaskSpec,
    controllers={
        **_TOOL_CONTROLLER,
        "joints": DIRECT_CONTROLLER,
        "skills": f"{_CONTROLLER_PACKAGE}.skills:Skills",
    },
    learned_controller=("arm-skills", f"{_CONTROLLER_PACKAGE}.skills:LearnedSkills"),
    agents={"scripted": "simyard.controllers.planners.arm.scripted:Scripted"},
    default_algorithm="dagger",
    conditional_algorithms=PIXEL_ALGORITHM,
    transfer_setting="engine",
    suggested_algorithms=("dagger", "ppo", "sac"),
    stored_settings={"gripper": "simyard.sims.arm.stored_settings:GripperHooks"},
    robustness={
        "object_size_spread": (0.2,),
        "object_mass_spread": (0.8,),
        "object_friction_spread": (0.5,),
    },
)

TASKS = {
    "arm-push": _make_task(
        world="simyard.sims.arm.manipulation.task:ArmPush",
        gym_id="simyard/ArmPush-v0",
        summary="A robot arm pushes a cube to a goal on the table",
        presets=presets.PUSH_PRESETS,
    ),
    "arm-pick": _make_task(
        world="simyard.sims.arm.manipulation.task:ArmPick",
        gym_id="simyard/ArmPick-v0",
        summary="A robot arm grasps an object, and brings it to a goal on the table or in the air",
        presets=presets.PICK_PRESETS,
    ),
    "arm-stack": _make_task(
        world="simyard.sims.arm.manipulation.task:ArmStack",
        gym_id="simyard/ArmStack-v0",
        summary="A robot arm stacks two to four blocks in a given order",
        presets=presets.STACK_PRESETS,
    ),
    "arm-skills": _make_task(
        world="simyard.sims.arm.manipulation.skills_task:ArmSkills",
        gym_id="simyard/ArmSkills-v0",
        summary="Pick, place and push on command. Its run is a controller for arm-stack",
        controllers=_TOOL_CONTROLLER,
        learned_controller=None,
        presets=presets.SKILLS_PRESETS,
    ),
}
