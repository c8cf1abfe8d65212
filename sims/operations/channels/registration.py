"""The controllers, agents and training presets of the channel-allocation task."""

from simyard.sims.presets import Preset, make_preset
from simyard.sims.task_spec import make_afterstate_task

_CHANNELS_PRESETS = (
    Preset({}, {"seconds": 300, "eval_episodes": 20}),
    Preset({"algo": "afterstate"}, {"envs": 128}),
    # Hundreds of calls start and end within the horizon, and a trace would sum their noise.
    make_preset("afterstate", {}, epsilon=0.0, hidden=[], trace_decay=0.0),
    make_preset("afterstate", {}, horizon=8, learning_rate=0.005),
)

TASKS = {
    "channels": make_afterstate_task(
        world="simyard.sims.operations.channels.task:Channels",
        gym_id="simyard/Channels-v0",
        summary="Give radio channels to calls, so that few are blocked",
        agents={
            "fixed": "simyard.controllers.planners.operations.channels:FixedAllocation",
            "borrowing": "simyard.controllers.planners.operations.channels:ChannelBorrowing",
            "max-availability": "simyard.controllers.planners.operations.channels:MaxAvailability",
        },
        presets=_CHANNELS_PRESETS,
        suggested_algorithms=(),
    ),
}
