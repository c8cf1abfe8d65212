"""The built-in tasks by name, collected from the `registration` module of each task directory."""

from dataclasses import replace

import gymnasium

from simyard.sims.arm import registration as arm
from simyard.sims.arm.manipulation import registration as manipulation
from simyard.sims.classic import registration as classic
from simyard.sims.elevators import registration as elevators
from simyard.sims.games import registration as games
from simyard.sims.goalkeeper import registration as goalkeeper
from simyard.sims.household import registration as household
from simyard.sims.operations.broker import registration as broker
from simyard.sims.operations.channels import registration as channels
from simyard.sims.operations.inventory import registration as inventory
from simyard.sims.operations.job_shop import registration as job_shop
from simyard.sims.operations.transfer_line import registration as transfer_line
from simyard.sims.task_spec import DIRECT_CONTROLLER, TaskSpec

TASKS = {
    **arm.TASKS,
    **manipulation.TASKS,
    **goalkeeper.TASKS,
    **household.TASKS,
    **elevators.TASKS,
    **classic.TASKS,
    **job_shop.TASKS,
    **transfer_line.TASKS,
    **inventory.TASKS,
    **channels.TASKS,
    **broker.TASKS,
    **games.TASKS,
}


def derive_task_spec(world_class: type) -> TaskSpec:
    """Return the spec of a user's `World`, inherited from its nearest built-in base class.

    Its optional class attribute `presets` applies after the inherited presets, and its
    `transfer_setting` replaces the inherited one.
    """
    specs_by_world = {spec.world: spec for spec in TASKS.values()}
    paths = (f"{base.__module__}:{base.__name__}" for base in world_class.__mro__)
    spec = next(filter(None, map(specs_by_world.get, paths)), TaskSpec(world_class))
    return replace(
        spec,
        world=world_class,
        gym_id="",
        controllers={**spec.controllers, "direct": DIRECT_CONTROLLER},
        presets=(*spec.presets, *getattr(world_class, "presets", ())),
        transfer_setting=getattr(world_class, "transfer_setting", spec.transfer_setting),
    )


def register_with_gymnasium() -> None:
    for name, task in TASKS.items():
        gymnasium.register(
            task.gym_id,
            entry_point="simyard.services.tasks.assembly:make_env",
            vector_entry_point="simyard.services.tasks.assembly:make_vector_env",
            kwargs={"task": name},
        )
