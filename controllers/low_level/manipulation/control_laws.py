"""Stateless feedback laws from an observation's fields to tool commands.

Their phases blend through linear ramps, so they label any state, and a small network fits them.
"""

from collections.abc import Mapping

import numpy as np

from simyard.sims.arm.manipulation.model import ManipulationModel
from simyard.sims.arm.manipulation.plant import get_gripper_command
from simyard.sims.common.arrays import Array, clip_array

GRASP_FIELDS = "error", "yaw_error", "headroom", "held", "gap"
PUSH_FIELDS = "reach", "carry", "yaw_error", "headroom"
_GAIN = 0.6  # The fraction of an error that one period removes
_PUSH_STEP = 0.3  # Object widths per period
_PUSH_STEERING = 0.2  # Per object width travelled


def compute_grasp_commands(
    model: ManipulationModel, fields: Mapping[str, Array], releases: Array, is_finished: Array
) -> Array:
    """Return commands [n, 5] that grasp the object and carry it to its target.

    Where `releases`, the fingers open at the target. Where `is_finished`, they stay open.
    """
    width = model.shape.width
    error = fields["error"] / width
    yaw_error, headroom, held, gap = (fields[name].ravel() for name in GRASP_FIELDS[1:])
    is_held = held > 0.5
    headroom = headroom / width
    # Misalignment is measured in clearances between an open finger and the object.
    misalignment = (np.hypot(error[:, 0], error[:, 1]) + 0.5 * np.abs(yaw_error)) * (
        width / model.grasp.clearance
    )
    is_shut = np.where(is_held, 0.0, _ramp(gap / width, 0.8, 0.4))
    # The tool descends through a funnel: it stays above the objects until it is aligned.
    hover = np.maximum(_ramp(misalignment, 0.4, 1.6), is_shut)
    rise = error[:, 2] + hover * np.maximum(headroom - error[:, 2], 0)
    is_blocked = _ramp(headroom, 0.3, 0.7) * _ramp(misalignment, 1.2, 2.4)
    steps = np.column_stack([error[:, :2] * (1 - is_blocked[:, None]), rise])

    closes = _ramp(misalignment, 1.2, 0.6) * _ramp(np.abs(error[:, 2]), 0.55, 0.25) * (1 - is_shut)
    opens = _ramp(np.linalg.norm(error, axis=1), 0.25, 0.1)
    grip = np.where(is_held, np.where(releases, 1 - opens, 1.0), np.where(is_finished, 0.0, closes))
    return np.column_stack([_make_motion_commands(model, _GAIN * steps, yaw_error), 1 - 2 * grip])


def compute_push_commands(model: ManipulationModel, fields: Mapping[str, Array]) -> Array:
    """Return commands [n, 4] that lower the tool behind the object, and push it to its target."""
    width = model.shape.width
    reach = fields["reach"] / width
    carry = fields["carry"][:, :2] / width
    headroom = fields["headroom"].ravel() / width
    distance = np.hypot(*carry.T)
    direction = carry / np.maximum(distance, 1e-9)[:, None]
    # The tool is `advance` ahead of the point where a push starts, and `across` beside its line.
    advance = -(reach[:, :2] * direction).sum(axis=1)
    across = reach[:, :2] + advance[:, None] * direction
    offset = np.hypot(*across.T)
    is_low = _ramp(-reach[:, 2], 0.7, 0.3)
    yaw_error = fields["yaw_error"].ravel()
    # The tool rises if it is beside or over the object, and descends only once it has turned.
    is_ahead = np.maximum(
        _ramp(advance - 0.7 * is_low, 0.05, 0.25), (1 - is_low) * _ramp(np.abs(yaw_error), 0.6, 1.0)
    )
    rise = reach[:, 2] + is_ahead * np.maximum(headroom - reach[:, 2], 0)
    is_blocked = _ramp(headroom, 0.3, 0.7) * _ramp(advance + 0.4 * np.minimum(offset, 1), 0.9, 1.2)
    pushes = is_low * _ramp(offset, 0.6, 0.25) * (1 - is_ahead)
    push_step = np.minimum(0.4 * distance, _PUSH_STEP) + _GAIN * np.maximum(-advance, 0)
    forward = pushes * push_step - (1 - pushes) * _GAIN * advance
    # The object follows the fingers sideways, so a strong correction would steer it off course.
    across_gain = pushes * _PUSH_STEERING * push_step + (1 - pushes) * _GAIN
    level_steps = (across_gain[:, None] * across + forward[:, None] * direction) * (
        1 - is_blocked[:, None]
    )
    # At the target it withdraws upwards, since the direction of a push is no longer defined.
    is_away = _ramp(distance * width / model.tolerance, 0.3, 0.6)
    withdrawal = (1 - is_away) * np.clip(headroom, 0, 0.3)
    steps = np.column_stack([level_steps * is_away[:, None], _GAIN * (is_away * rise + withdrawal)])
    return _make_motion_commands(model, steps, is_away * yaw_error)


def compute_skill_commands(model: ManipulationModel, fields: Mapping[str, Array]) -> Array:
    """Return commands [n, 5] for the fields of a `SkillTracker`."""
    is_push, releases, is_finished = fields["mode"].T > 0.5
    commands = compute_grasp_commands(model, fields, releases, is_finished)
    if is_push.any():
        commands[is_push, :4] = compute_push_commands(model, fields)[is_push]
        commands[is_push, 4] = get_gripper_command(model, model.grasp.push_position)
    return commands


def _make_motion_commands(model: ManipulationModel, steps: Array, yaw_errors: Array) -> Array:
    """Return commands [n, 4] for `steps` [n, 3], which are in object widths per period."""
    velocities = steps * (model.shape.width / (model.period * model.tool_speed))
    velocities[:, :2] /= np.maximum(np.hypot(velocities[:, :1], velocities[:, 1:2]), 1)
    yaw_rates = _GAIN * yaw_errors / (model.period * model.yaw_speed)
    return clip_array(np.column_stack([velocities, yaw_rates]), -1, 1)


def _ramp(values: Array, start: float, end: float) -> Array:
    """Return 0 at `start`, rising linearly to 1 at `end`, and constant beyond either."""
    return clip_array((values - start) / (end - start), 0, 1)
