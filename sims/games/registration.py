"""The controllers, agents and training presets of the games."""

from typing import Any

from simyard.sims.presets import Preset, make_preset
from simyard.sims.task_spec import make_afterstate_task

_GAME_NETWORK: dict[str, Any] = {"normalise": False, "activation": "relu"}
_TIC_TAC_TOE_PRESETS = (
    Preset({}, {"eval_episodes": 1000}),
    make_preset(
        "afterstate", {}, 1_000_000, **_GAME_NETWORK, horizon=8, epsilon=0.3, learning_rate=0.005
    ),
)
_BACKGAMMON_PRESETS = (
    Preset({}, {"seconds": 600, "eval_episodes": 1000}),
    make_preset(
        "afterstate", {}, **_GAME_NETWORK, hidden=[128, 32], horizon=8, minibatch=256, epsilon=0.0
    ),
)

TASKS = {
    "tic-tac-toe": make_afterstate_task(
        world="simyard.sims.games.tic_tac_toe:TicTacToe",
        gym_id="simyard/TicTacToe-v0",
        summary="Three in a row, against a random, imperfect or perfect player",
        agents={
            "minimax": "simyard.controllers.planners.tic_tac_toe:Minimax",
            "imperfect": "simyard.controllers.planners.tic_tac_toe:Imperfect",
        },
        presets=_TIC_TAC_TOE_PRESETS,
        suggested_algorithms=("menace", "q-learning", "ppo", "dqn"),
    ),
    "backgammon": make_afterstate_task(
        world="simyard.sims.games.backgammon:Backgammon",
        gym_id="simyard/Backgammon-v0",
        summary="TD-Gammon, by self-play",
        presets=_BACKGAMMON_PRESETS,
        suggested_algorithms=(),
    ),
}
