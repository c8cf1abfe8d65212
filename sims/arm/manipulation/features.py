"""The geometry of moving one object to a target, which observations, rewards and skills share."""

import math
from typing import NamedTuple

import numpy as np

from simyard.sims.arm.manipulation.plant import ManipulationPlant
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached, jit_internal
from simyard.sims.scene.rotations import to_rotation_matrices

NO_OBJECT = -1
# Among equivalent yaws, the one nearest to this fraction of the tool's yaw is chosen. That breaks
# ties consistently, and keeps the wrist near the middle of its range.
_YAW_HYSTERESIS = 0.15
_TRAVEL_CLEARANCE = 0.45  # Fraction of the object's width


class Assignment(NamedTuple):
    """What each environment should do next."""

    object_indices: Array
    targets: Array
    """[n, 3]: where the object's center should be."""
    support_indices: Array
    """The object that it should rest on, or NO_OBJECT."""
    is_push: Array
    is_finished: Array
    """Whether nothing remains but to open the fingers and withdraw."""


class Features(NamedTuple):
    """Vectors are in the world's axes, in meters."""

    reach: Array
    """[n, 3]: from the tool to where it grasps the object, or starts pushing it."""
    carry: Array
    """[n, 3]: from the object to its target."""
    yaw_error: Array
    """The turn that aligns the fingers with the object, or a held object with its support."""
    tool_yaw: Array
    """Relative to the home pose."""
    held: Array
    headroom: Array
    """How far the tool must rise before it, or what it holds, clears all other objects."""


class _Sizes(NamedTuple):
    table_height: float
    home_yaw: float
    width: float
    top_height: float
    rest_height: float
    tip_depth: float
    grasp_height: float
    push_offset: float
    push_standoff: float
    is_round: bool


def get_push_standoff(width: float, push_radius: float) -> float:
    """Return the distance from a cube's center at which the fingers clear it at any yaw."""
    return 0.9 * width + push_radius


def compute_features(plant: ManipulationPlant, assignment: Assignment) -> Features:
    model = plant.model
    grasp = model.grasp
    extents = model.shape.extents
    sizes = _Sizes(
        table_height=model.table_height,
        home_yaw=model.layout.home_yaw,
        width=model.shape.width,
        top_height=float(extents[2]) - model.shape.rest_height,
        rest_height=model.shape.rest_height,
        tip_depth=grasp.tip_depth,
        grasp_height=grasp.grasp_height,
        push_offset=grasp.push_offset,
        push_standoff=get_push_standoff(model.shape.width, grasp.push_radius),
        is_round=model.object_name == "cylinder",
    )
    count = plant.count
    features = Features(*np.empty((2, count, 3)), *np.empty((4, count)))
    rotations = to_rotation_matrices(plant.scene.state.object_poses[..., 3:])
    objects = np.ascontiguousarray(plant.object_positions), rotations, plant.is_held
    _fill_features(features, sizes, extents, plant.tool_poses, objects, assignment)
    return features


@jit_cached
def _fill_features(
    features: Features,
    sizes: _Sizes,
    extents: Array,
    tool_poses: Array,
    objects: tuple[Array, Array, Array],
    assignment: Assignment,
) -> None:
    positions, rotations, is_held = objects
    for i in range(len(tool_poses)):
        tool = tool_poses[i]
        index = assignment.object_indices[i]
        held = is_held[i, index] and not (assignment.is_finished[i] or assignment.is_push[i])
        yaw = _wrap(math.atan2(tool[1, 0], tool[0, 0]) - sizes.home_yaw, 2 * math.pi)
        reference_yaw = sizes.home_yaw + _YAW_HYSTERESIS * yaw
        for axis in range(3):
            features.reach[i, axis] = positions[i, index, axis] - tool[axis, 3]
            features.carry[i, axis] = assignment.targets[i, axis] - positions[i, index, axis]
        tool_height = max(
            positions[i, index, 2] + sizes.grasp_height, sizes.table_height + 1.1 * sizes.tip_depth
        )
        features.reach[i, 2] = tool_height - tool[2, 3]
        top = sizes.table_height
        for other in range(positions.shape[1]):
            if other != index or not held:
                top = max(top, positions[i, other, 2] + sizes.top_height)
        bottom = (
            positions[i, index, 2] - sizes.rest_height if held else tool[2, 3] - sizes.tip_depth
        )
        headroom = top + _TRAVEL_CLEARANCE * sizes.width - bottom

        support = assignment.support_indices[i]
        if assignment.is_finished[i]:
            features.reach[i, 0] = features.reach[i, 1] = 0.0
            features.reach[i, 2] = headroom
            turn = yaw + sizes.home_yaw - reference_yaw
        elif assignment.is_push[i]:
            heading = math.atan2(features.carry[i, 1], features.carry[i, 0])
            for axis, component in enumerate((math.cos(heading), math.sin(heading))):
                features.reach[i, axis] -= sizes.push_standoff * component
                features.reach[i, axis] -= sizes.push_offset * tool[axis, 1]
            features.reach[i, 2] = sizes.table_height + sizes.rest_height - tool[2, 3]
            turn = _wrap(heading - reference_yaw, math.pi)
        elif not held:
            turn = _choose_grasp_turn(
                sizes, extents, positions[i], rotations[i], index, reference_yaw
            )
        elif support == NO_OBJECT:
            turn = yaw + sizes.home_yaw - reference_yaw
        else:
            twist = _get_cube_yaw(rotations[i, support]) - _get_cube_yaw(rotations[i, index])
            turn = _wrap(yaw + sizes.home_yaw + twist - reference_yaw, math.pi / 2)
        features.yaw_error[i] = reference_yaw + turn - sizes.home_yaw - yaw
        features.tool_yaw[i] = yaw
        features.held[i] = held
        features.headroom[i] = headroom


@jit_internal
def _choose_grasp_turn(
    sizes: _Sizes, extents: Array, positions: Array, rotations: Array, index: int, reference: float
) -> float:
    """Return the yaw, relative to `reference`, that closes along a level and unobstructed axis."""
    rotation = rotations[index]
    if sizes.is_round and abs(rotation[2, 2]) > 0.7:
        return sizes.home_yaw - reference
    best_cost = math.inf
    best_turn = 0.0
    for axis in range(3):
        x, y, z = rotation[0, axis], rotation[1, axis], rotation[2, axis]
        turn = _wrap(math.atan2(y, x) + math.pi / 2 - reference, math.pi)
        cost = abs(turn) + 20 * abs(z) + 10 * extents[axis] / sizes.width
        for other in range(len(positions)):
            dx = positions[other, 0] - positions[index, 0]
            dy = positions[other, 1] - positions[index, 1]
            distance = math.hypot(dx, dy)
            # The fingers are in the way of near objects, and the wider palm of tall stacks.
            extent = 2.5 * sizes.width + min(positions[other, 2] - positions[index, 2], sizes.width)
            if sizes.width / 2 < distance < extent + sizes.width / 2:
                cost += (
                    10
                    * abs(dx * x + dy * y)
                    / distance
                    * min((extent - distance) / sizes.width + 0.5, 1)
                )
        if cost < best_cost:
            best_cost = cost
            best_turn = turn
    return best_turn


@jit_internal
def _get_cube_yaw(rotation: Array) -> float:
    """Return the direction of a level axis, whichever face the cube lies on."""
    axis = 0 if abs(rotation[2, 0]) < 0.7 else 1
    return math.atan2(rotation[1, axis], rotation[0, axis])


@jit_internal
def _wrap(angle: float, period: float) -> float:
    return angle - period * math.floor(angle / period + 0.5)
