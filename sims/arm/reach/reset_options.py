"""Validation of the start and the goal that `reset(options=...)` sets."""

from typing import Any

import numpy as np

from simyard.sims.arm.kinematics import make_poses
from simyard.sims.arm.model import ReachModel
from simyard.sims.common.arrays import Array, Info
from simyard.sims.common.errors import InputError, make_unknown_name_error

_OPTION_NAMES = "start", "goal"


def parse_reset_options(
    model: ReachModel, options: Info, count: int
) -> tuple[Array | None, Array | None]:
    """Return the joint positions [count, joints] and the goal poses [count, 3, 4], where given."""
    for name in options:
        if name not in _OPTION_NAMES:
            raise make_unknown_name_error("reset option", str(name), _OPTION_NAMES)
    return (
        _parse_starts(model, options["start"], count) if "start" in options else None,
        _parse_goals(model, options["goal"], count) if "goal" in options else None,
    )


def _parse_starts(model: ReachModel, values: Any, count: int) -> Array:
    robot = model.robot
    starts = _parse_rows("start", values, count, len(robot.joints), "joint positions")
    for name, angles, low, high in zip(
        robot.joints, starts.T, robot.chain.low, robot.chain.high, strict=True
    ):
        if (outside := angles[(angles < low) | (angles > high)]).size:
            raise InputError(
                f"The reset's start has {name} at {outside[0]:g}, outside {low:g} to {high:g}."
            )
    if (colliding := starts[(model.clearance(starts) <= 0).any(axis=1)]).size:
        raise InputError(f"The reset's start {colliding[0].tolist()} is in collision.")
    return starts


def _parse_goals(model: ReachModel, values: Any, count: int) -> Array:
    if not model.settings.orientation:
        return make_poses(_parse_rows("goal", values, count, 3, "a position in meters"))
    rows = _parse_rows("goal", values, count, 9, "a position in meters, then the x and y axes")
    position, x_axis, y_axis = np.split(rows, 3, axis=1)
    poses = np.stack([x_axis, y_axis, np.cross(x_axis, y_axis), position], axis=2)
    rotations = poses[..., :3]
    if not np.allclose(rotations @ rotations.mT, np.eye(3), atol=1e-2):
        raise InputError("The x and y axes of the reset's goal must be orthogonal unit vectors.")
    return poses


def _parse_rows(name: str, values: Any, count: int, size: int, content: str) -> Array:
    error = InputError(
        f"The reset's {name} must be {size} finite numbers ({content}), or one such row for each "
        f"of the {count} environments that are reset."
    )
    try:
        rows = np.array(values, float)
    except TypeError, ValueError:
        raise error from None
    if rows.shape not in ((size,), (count, size)) or not np.isfinite(rows).all():
        raise error
    return np.broadcast_to(rows, (count, size)).copy()
