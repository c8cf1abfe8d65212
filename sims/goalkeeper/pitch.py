"""The pitch's dimensions, in SI units, and its visuals.

The x axis points away from the goal line, and the y axis along it.
"""

from simyard.sims.physics.bullet import Vector3, create_visual_body

LENGTH = 1.4
HALF_WIDTH = 0.4
WALL_HEIGHT = 0.05
BALL_RADIUS = 0.021
BALL_MASS = 0.046
KEEPER_X = 0.07
KEEPER_HALF_EXTENTS = (0.015, 0.04, 0.035)
KEEPER_MASS = 0.8
MAX_POSITION = HALF_WIDTH - KEEPER_HALF_EXTENTS[1] - 0.005
CONTACT_X = KEEPER_X + KEEPER_HALF_EXTENTS[0] + BALL_RADIUS
"""The x of the ball's center at contact with the keeper."""
WALL_Y = HALF_WIDTH - BALL_RADIUS
"""The |y| of the ball's center at contact with a wall."""
FRAME_SECONDS = 1 / 30
MAX_VOLTAGE = 24.0
MAX_SPEED = 1.0
MOTOR_TIME_CONSTANT = 0.08
"""The time constant, in seconds, of the keeper's first-order velocity response."""

BALL_COLOR = (1.0, 0.45, 0.05)
KEEPER_COLOR = (0.15, 0.35, 0.85)
_GRASS_COLOR = (0.2, 0.55, 0.3)
_STRIPE_COLOR = (0.24, 0.6, 0.34)
_WALL_COLOR = (0.62, 0.65, 0.7)
_WHITE = (1, 1, 1)
_BACK_X = -0.12
_POST_HALF_WIDTH = 0.008
_GOAL_HEIGHT = 0.13


def create_pitch_visuals(client: int) -> list[int]:
    """Create the static visual bodies, and return their ids."""
    return [
        create_visual_body(client, color, center, halfExtents=half_extents)
        for color, center, half_extents in get_pitch_boxes()
    ]


def get_pitch_boxes() -> list[tuple[tuple[float, ...], Vector3, Vector3]]:
    """Return the color, the center and the half extents of each static box."""
    stripe_width = (LENGTH - _BACK_X) / 10
    half_length = (LENGTH - _BACK_X) / 2
    boxes: list[tuple[tuple[float, ...], Vector3, Vector3]] = [
        (
            (_GRASS_COLOR, _STRIPE_COLOR)[k % 2],
            (_BACK_X + (k + 0.5) * stripe_width, 0, -0.01),
            (stripe_width / 2, HALF_WIDTH, 0.01),
        )
        for k in range(10)
    ]
    boxes.append((_WHITE, (0, 0, 0), (0.005, HALF_WIDTH, 0.0005)))
    boxes.append((_WALL_COLOR, (KEEPER_X, 0, 0), (0.003, HALF_WIDTH, 0.0005)))
    boxes.append(
        (
            _WHITE,
            (0, 0, _GOAL_HEIGHT),
            (_POST_HALF_WIDTH, HALF_WIDTH + 2 * _POST_HALF_WIDTH, _POST_HALF_WIDTH),
        )
    )
    for side in (-1, 1):
        wall_center = (_BACK_X + half_length, side * (HALF_WIDTH + 0.01), WALL_HEIGHT / 2 - 0.01)
        boxes.append((_WALL_COLOR, wall_center, (half_length, 0.01, WALL_HEIGHT / 2 + 0.01)))
        post_center = (0, side * (HALF_WIDTH + _POST_HALF_WIDTH), _GOAL_HEIGHT / 2)
        boxes.append((_WHITE, post_center, (_POST_HALF_WIDTH, _POST_HALF_WIDTH, _GOAL_HEIGHT / 2)))
    return boxes
