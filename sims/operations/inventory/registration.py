"""The controllers, agents and training presets of the inventory task."""

from simyard.sims.presets import FREQUENT_UPDATES, Preset, make_preset
from simyard.sims.task_spec import make_afterstate_task

_INVENTORY_PRESETS = (
    Preset({}, {"seconds": 300}),
    FREQUENT_UPDATES,
    make_preset("afterstate", {}, gamma=0.95, hidden=[32, 32], horizon=8, epochs=2, minibatch=256),
)

TASKS = {
    "inventory": make_afterstate_task(
        world="simyard.sims.operations.inventory.task:Inventory",
        gym_id="simyard/Inventory-v0",
        summary="Order for a warehouse, and ship to its stores",
        agents={"order-up-to": "simyard.controllers.planners.operations.base_stock:OrderUpTo"},
        presets=_INVENTORY_PRESETS,
        suggested_algorithms=("ppo",),
    ),
}
