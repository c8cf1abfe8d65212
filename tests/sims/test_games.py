import gnubg
import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference_solutions import get_gnubg_afterstates, sample_backgammon_position

from simyard.services import InputError
from simyard.sims.games.backgammon_afterstates import BackgammonAfterstates
from simyard.sims.games.backgammon_notation import format_board, format_play, parse_play
from simyard.sims.games.plays import OPENING_BOARD, plays_of
from simyard.sims.games.tic_tac_toe import get_position_tables

OPENING_PLAY_COUNTS = dict(
    zip(
        (21, 31, 41, 51, 61, 32, 42, 52, 62, 43, 53, 63, 54, 64, 65, 11, 22, 33, 44, 55, 66),
        (15, 16, 14, 8, 10, 17, 18, 8, 14, 17, 9, 14, 9, 14, 7, 42, 75, 73, 52, 4, 11),
        strict=True,
    )
)


def test_tic_tac_toe_position_counts_and_game_value():
    lookup = get_position_tables()
    visited = {0}
    frontier = {0}
    while frontier:
        frontier = {
            successor
            for position in frontier
            if not lookup.is_terminal[position]
            for successor in lookup.next_positions[position]
            if successor >= 0
        }
        visited |= frontier
    assert len(visited) == 5478
    assert len(set(lookup.canonical_positions[list(visited)])) == 765
    assert not lookup.q_values[0].any()


def test_move_to_occupied_square_loses():
    with gymnasium.make("simyard/TicTacToe-v0", opponent="self") as env:
        env.reset(seed=0)
        env.step(4)
        _, reward, terminated, *_ = env.step(4)
        assert reward == -1
        assert terminated


def test_opening_roll_play_counts():
    assert {
        roll: len(plays_of(OPENING_BOARD, divmod(roll, 10))) for roll in OPENING_PLAY_COUNTS
    } == OPENING_PLAY_COUNTS


@pytest.mark.long
@pytest.mark.skipif(not gnubg.PYTHON.exists(), reason="needs GNU Backgammon")
def test_legal_plays_match_gnu_backgammon():
    rng = np.random.default_rng(0)
    with gnubg.connect_gnubg() as call_gnubg:
        for _ in range(2000):
            board, dice = sample_backgammon_position(rng)
            results = [next_board.tobytes() for _, next_board in plays_of(board, dice)]
            assert sorted(results) == sorted(get_gnubg_afterstates(call_gnubg, board, dice)), (
                board,
                dice,
            )


@given(st.integers(0, 10**6))
def test_play_notation_round_trip(seed):
    board, dice = sample_backgammon_position(np.random.default_rng(seed))
    for index, (play, _) in list(enumerate(plays_of(board, dice)))[:20]:
        assert parse_play(board, dice, format_play(play)) == index


def test_play_notation_variants():
    assert (
        len(
            {
                parse_play(OPENING_BOARD, (6, 5), text)
                for text in ("24/13", "24/18/13", "18-13, 24-18")
            }
        )
        == 1
    )
    assert parse_play(OPENING_BOARD, (5, 5), "13/3(2)") == parse_play(
        OPENING_BOARD, (5, 5), "13/8(2) 8/3(2)"
    )
    for text in ("24/18", "24/19 13/7", "hello", "", "99/0"):
        with pytest.raises(InputError, match=r"not a legal play\. Valid choices: 24/18 18/13"):
            parse_play(OPENING_BOARD, (6, 5), text)
    assert format_board(OPENING_BOARD).count("167 pips") == 2


def test_features_match_td_gammon_encoding():
    board = np.zeros((1, 2, 25), np.int8)
    board[0, 0, [0, 5]] = (6, 1)
    board[0, 1, [3, 24]] = (2, 3)
    candidates = BackgammonAfterstates().candidates(
        {"board": board, "dice": np.array([[6, 6]], np.int8)}
    )
    player_features, opponent_features = candidates.features[0].reshape(2, 98)
    np.testing.assert_allclose(
        [*player_features[:4], player_features[4:96].sum(), *player_features[96:]],
        [1, 1, 1, 0, 0, 0, 0.8],
    )
    np.testing.assert_allclose(
        [*opponent_features[12:16], *opponent_features[96:]], [1, 1, 0, 0, 1.5, 10 / 15], rtol=1e-6
    )


def test_dice_and_starting_player_are_unbiased():
    envs = gymnasium.make_vec("simyard/Backgammon-v0", 256)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    steps = [envs.step(envs.action_space.sample()) for _ in range(300)]
    dice = np.array([step[0]["dice"] for step in steps])
    rewards = np.array([step[1] for step in steps])
    assert dice.mean() == pytest.approx(3.5, abs=0.02)
    assert (dice[..., 0] == dice[..., 1]).mean() == pytest.approx(1 / 6, abs=0.01)
    assert rewards[rewards != 0].mean() == pytest.approx(0, abs=0.08)
