"""The controllers, agents and training presets of the job-shop task."""

from simyard.sims.presets import FREQUENT_UPDATES, Preset, make_preset
from simyard.sims.task_spec import make_afterstate_task

_JOB_SHOP_PRESETS = (
    Preset({}, {"seconds": 600}),
    FREQUENT_UPDATES,
    make_preset(
        "afterstate", {}, epsilon=0.0, temperature=0.02, trace_decay=0.8, learning_rate=0.001
    ),
)

TASKS = {
    "job-shop": make_afterstate_task(
        world="simyard.sims.operations.job_shop.task:JobShop",
        gym_id="simyard/JobShop-v0",
        summary="Schedule jobs on machines, to finish soonest",
        agents={
            "spt": "simyard.controllers.planners.operations.job_shop:SPT",
            "mwkr": "simyard.controllers.planners.operations.job_shop:MWKR",
            "fifo": "simyard.controllers.planners.operations.job_shop:FIFO",
        },
        presets=_JOB_SHOP_PRESETS,
        suggested_algorithms=(),
    ),
}
