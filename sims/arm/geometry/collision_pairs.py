"""Select the pairs of convex pieces that are checked for collisions."""

import numpy as np

from simyard.sims.arm.geometry.collision import compute_distances
from simyard.sims.arm.kinematics import compute_tool_kinematics
from simyard.sims.arm.robot import FLOOR, CollisionShapes, KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError

# A pair that collides in this fraction of the poses overlaps by construction, and is disabled.
_SELF_OVERLAP_FRACTION = 0.6
_STATIC_OVERLAP_FRACTION = 0.98
# Fractions of the reach
_MOUNT_CLEARANCE = 0.02
_MAX_HOUSING_WIDTH = 0.75
_MOUNT_POSE_COUNT = 100
_MAX_PAIR_COUNT = 100_000
_MAX_BATCH_DISTANCE_COUNT = 4_000_000


def select_collision_pairs(
    chain: KinematicChain,
    shapes: CollisionShapes,
    poses: Array,
    *,
    reach: float,
    max_distance: float,
) -> tuple[CollisionShapes, list[str]]:
    """Return `shapes` with its `pairs` and `floor_height` set, and notes for the user.

    A pair is kept if it comes within `max_distance` meters in one of `poses` [n, joints], and is
    neither adjacent nor overlapping by construction.
    """
    is_fixture = _find_fixtures(chain, shapes, poses, reach)
    pairs = _list_candidate_pairs(chain, shapes.body_indices, is_fixture, reach)
    shapes = shapes._replace(pairs=pairs)
    is_floor = pairs[:, 1] == FLOOR
    batch_count = 1 + len(poses) * len(pairs) // _MAX_BATCH_DISTANCE_COUNT
    collision_fractions = np.zeros(len(pairs))
    min_distances = np.full(len(pairs), np.inf)
    max_distances = np.full(len(pairs), -np.inf)
    floor_collisions = []
    for batch in np.array_split(poses, batch_count):
        distances = compute_distances(chain, shapes, batch, max_distance)[:, :-1]
        collision_fractions += (distances <= 0).sum(axis=0) / len(poses)
        min_distances = np.minimum(min_distances, distances.min(axis=0))
        max_distances = np.maximum(max_distances, distances.max(axis=0))
        floor_collisions.append(distances[:, is_floor] <= 0)

    has_fixture = is_fixture[pairs[:, 0], pairs[:, 1]] & ~is_floor
    overlaps = collision_fractions >= np.where(
        is_floor | has_fixture, _STATIC_OVERLAP_FRACTION, _SELF_OVERLAP_FRACTION
    )
    keep = ~overlaps & (min_distances < max_distance) & (max_distances - min_distances > 1e-6)
    notes = []
    if overlap_count := len(np.unique(pairs[overlaps & has_fixture, 0])):
        notes.append(
            f"{overlap_count} of the base's collision shapes overlap a moving link in nearly every "
            "pose, and are not checked against that link."
        )
    is_below_floor = (
        compute_tool_kinematics(chain, poses)[0][:, 2, 3] < shapes.floor_height[0] - 1e-6
    )
    hits_floor = np.vstack(floor_collisions)[:, keep[is_floor]].any(axis=1)
    if (hits_floor | is_below_floor).mean() > 0.9:
        notes.append("The arm works below its base, so there is no floor.")
        shapes = shapes._replace(floor_height=np.array([-np.inf]))
        keep &= ~is_floor
    return shapes._replace(pairs=pairs[keep]), notes


def _find_fixtures(
    chain: KinematicChain, shapes: CollisionShapes, poses: Array, reach: float
) -> Array:
    """Return a mask [pieces, pieces]: piece i is a work-cell fixture that piece j can collide with.

    Of the base's pieces, one that is clear of the first moving body, such as a post, is a fixture
    for every body. A wide one that carries that body, such as a table, is one for the other bodies.
    """
    body_indices = shapes.body_indices
    is_fixture = np.zeros((len(body_indices), len(body_indices)), bool)
    first_body = body_indices[body_indices > 0].min()
    mounted_pieces = np.flatnonzero(body_indices == first_body)
    clearance = _MOUNT_CLEARANCE * reach
    for piece in np.flatnonzero(body_indices == 0):
        pairs = np.column_stack([np.full_like(mounted_pieces, piece), mounted_pieces])
        distances = compute_distances(
            chain, shapes._replace(pairs=pairs), poses[:_MOUNT_POSE_COUNT], clearance
        )
        points = shapes.points[shapes.point_offsets[piece] : shapes.point_offsets[piece + 1]]
        width = np.ptp(points, axis=0).max() + 2 * shapes.paddings[piece]
        if distances.min(axis=1).max() >= clearance:
            is_fixture[piece] = body_indices > 0
        elif width > _MAX_HOUSING_WIDTH * reach:
            is_fixture[piece] = body_indices > first_body
    return is_fixture


def _list_candidate_pairs(
    chain: KinematicChain, body_indices: Array, is_fixture: Array, reach: float
) -> Array:
    body_range = range(len(chain.axes) + 1)
    is_checked = np.array(
        [[_can_collide(chain, inner, outer, reach) for outer in body_range] for inner in body_range]
    )
    is_candidate = is_checked[np.ix_(body_indices, body_indices)] | is_fixture
    if (pair_count := int(is_candidate.sum())) > _MAX_PAIR_COUNT:
        raise InputError(
            f"its {len(body_indices)} convex collision shapes form {pair_count} pairs, and "
            f"the limit is {_MAX_PAIR_COUNT}. Simplify the <collision> geometry."
        )
    moving_pieces = np.flatnonzero(body_indices)
    floor_pairs = np.column_stack([moving_pieces, np.full_like(moving_pieces, FLOOR)])
    return np.ascontiguousarray(np.vstack([np.argwhere(is_candidate), floor_pairs]))


def _can_collide(chain: KinematicChain, inner: int, outer: int, reach: float) -> bool:
    """Return False for bodies that are adjacent, or joined by a ball or universal joint."""
    if outer <= inner or (middle := chain.parents[outer - 1]) == inner:
        return False
    if middle == 0 or chain.parents[middle - 1] != inner:
        return True
    normal = np.cross(chain.axes[middle - 1], chain.axes[outer - 1])
    offset = abs(normal @ (chain.pivots[middle - 1] - chain.pivots[outer - 1]))
    return bool(offset > 0.01 * reach or np.linalg.norm(normal) < 0.1)
