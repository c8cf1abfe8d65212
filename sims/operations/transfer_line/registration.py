"""The controllers, agents and training presets of the transfer-line task."""

from simyard.sims.presets import FREQUENT_UPDATES, Preset, make_preset
from simyard.sims.task_spec import make_afterstate_task

_TRANSFER_LINE_PRESETS = (
    Preset({}, {"seconds": 120, "eval_episodes": 500}),
    FREQUENT_UPDATES,
    make_preset("afterstate", {}, average=True, epsilon=0.1, trace_decay=0.6, normalise=False),
    # A failure's cost far exceeds the action gap, so each gradient step averages many samples.
    Preset({"algo": "afterstate"}, {"envs": 512}),
    make_preset("afterstate", {}, minibatch=4096, learning_rate=0.003),
)

TASKS = {
    "transfer-line": make_afterstate_task(
        world="simyard.sims.operations.transfer_line.task:TransferLine",
        gym_id="simyard/TransferLine-v0",
        summary="Run and maintain a line of wearing machines, to meet demand with little stock",
        agents={
            "kanban": "simyard.controllers.planners.operations.base_stock:Kanban",
            "conwip": "simyard.controllers.planners.operations.base_stock:CONWIP",
        },
        presets=_TRANSFER_LINE_PRESETS,
    ),
}
