"""The controllers, agents and training presets of the broker task."""

from simyard.sims.presets import make_preset
from simyard.sims.task_spec import make_afterstate_task

_BROKER_PRESETS = (
    # Unless most actions are random, the position correlates with the trend and is credited for it.
    make_preset(
        "afterstate", {}, 1_000_000, epsilon=0.9, trace_decay=0.0, hidden=[32, 32], horizon=8
    ),
    make_preset("afterstate", {}, learning_rate=0.005),
)

TASKS = {
    "broker": make_afterstate_task(
        world="simyard.sims.operations.broker.task:Broker",
        gym_id="simyard/Broker-v0",
        summary="Move capital between cash and a stock, on synthetic prices or your own",
        agents={
            "buy-and-hold": "simyard.controllers.planners.operations.broker:BuyAndHold",
            "cash": "simyard.controllers.planners.operations.broker:Cash",
            "foresight": "simyard.controllers.planners.operations.broker:Foresight",
        },
        presets=_BROKER_PRESETS,
    ),
}
