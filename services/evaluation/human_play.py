"""Games between a human and an agent, in the terminal."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, Literal, TypedDict

import numpy as np

from simyard.services.agents.resolution import AgentLike, bind_agent
from simyard.services.config.loader import PathLike, load_config, merge_configs
from simyard.services.config.plugins import load_class
from simyard.services.tasks.registry import TASKS
from simyard.services.tasks.resolution import get_task_spec, resolve_task
from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.games.game import Game
from simyard.sims.vector.env_batch import EnvBatch
from simyard.sims.world import World

_OUTCOMES: dict[int, tuple[Literal["won", "drawn", "lost"], str]] = {
    1: ("won", "You win."),
    0: ("drawn", "A draw."),
    -1: ("lost", "You lose."),
}


class OutcomeCounts(TypedDict):
    """Game outcomes from the human player's point of view."""

    won: int
    drawn: int
    lost: int


def duel(
    task: str,
    agent: AgentLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> OutcomeCounts:
    """Play against `agent`. The human moves first in alternate games, including the first.

    Without a `seed`, the games are seeded from system entropy.
    """
    task_name, build_task = resolve_task(task)
    task_spec = get_task_spec(build_task)
    if not (task_spec and issubclass(load_class(task_spec.world, World), Game)):
        game_names = (
            name for name, spec in TASKS.items() if issubclass(load_class(spec.world, World), Game)
        )
        raise make_unknown_name_error("game", task_name, game_names)
    config_values = merge_configs(
        load_config(config, settings, seed=seed), {"task": {"opponent": "self"}}
    )
    bound_agent = bind_agent(task, agent, config_values, settings)
    outcome_counts = OutcomeCounts(won=0, drawn=0, lost=0)
    seeds = np.random.SeedSequence(config_values.get("seed")).generate_state(episodes or 1).tolist()
    with closing(EnvBatch(bound_agent.task_instance.source, 1, autoreset=False)) as envs:
        env: Any = envs.first_env
        game: Game = env.world
        print(game.input_help, "q stops.")
        for game_index, game_seed in enumerate(seeds):
            observation = env.reset(seed=[game_seed])[0]
            is_human_turn = game_index % 2 == 0
            bound_agent.agent.reset([game_seed])
            while not game.done[0]:
                action = (
                    _prompt_for_move(game)
                    if is_human_turn
                    else int(bound_agent.agent.act(observation)[0])
                )
                if action is None:
                    return outcome_counts
                if not is_human_turn:
                    print(f"\nThe agent plays {game.format_move(0, action)}.")
                observation = env.step(np.array([action]))[0]
                is_human_turn = not is_human_turn
            outcome, message = _OUTCOMES[int(game.results[0]) * (-1 if is_human_turn else 1)]
            outcome_counts[outcome] += 1
            print("", game.format_position(0, flip=not is_human_turn), message, sep="\n")
    return outcome_counts


def _prompt_for_move(game: Game) -> int | None:
    print("", game.format_position(0), sep="\n")
    while True:
        try:
            user_input = input("Your move: ").strip()
            return None if user_input.lower() in ("q", "quit") else game.parse_move(0, user_input)
        except EOFError:
            return None
        except InputError as error:
            print(error)
