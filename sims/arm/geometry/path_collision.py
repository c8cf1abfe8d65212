"""Collision checks along an arm's motion, skipping the poses that cannot collide."""

import numpy as np

from simyard.sims.arm.geometry.collision import compute_distances_kernel
from simyard.sims.arm.robot import CollisionShapes, KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached


def compute_motion_bounds(chain: KinematicChain, shapes: CollisionShapes) -> Array:
    """Return for each joint the farthest that any shape moves per unit of its displacement."""
    point_frames = shapes.body_indices.repeat(np.diff(shapes.point_offsets))
    travels = np.maximum(-chain.low, chain.high)[chain.dof_indices] * np.abs(chain.gear_ratios)
    # The radius about each body's pivot that contains it and its descendants, in any pose
    radii = np.zeros(len(chain.axes))
    for body in reversed(range(len(radii))):
        offsets = shapes.points[point_frames == body + 1] - chain.pivots[body]
        radii[body] = np.linalg.norm(offsets, axis=1).max(initial=radii[body])
        if (parent := chain.parents[body] - 1) >= 0:
            link_length = np.linalg.norm(chain.pivots[body] - chain.pivots[parent])
            extension = travels[body] if chain.is_prismatic[body] else 0
            radii[parent] = max(radii[parent], link_length + extension + radii[body])
    body_bounds = np.where(chain.is_prismatic, 1, radii) * np.abs(chain.gear_ratios)
    return np.bincount(chain.dof_indices, body_bounds, len(chain.low))


@jit_cached
def check_segment(
    chain: KinematicChain,
    shapes: CollisionShapes,
    motion_bounds: Array,
    spheres: Array,
    starts: Array,
    ends: Array,
    check_count: int,
    free_angles: Array,
    free_distances: Array,
    collided: Array,
) -> None:
    """Set `collided` for the arms that collide at `check_count` even steps from `starts` to `ends`.

    At `free_angles`, each arm is known to be at least `free_distances` from any collision.
    """
    arm_count, joint_count = starts.shape
    pose = np.empty((1, joint_count))
    max_distances = np.full(len(shapes.pairs) + 1, 1e-9)
    for i in range(arm_count):
        for check in range(1, check_count + 1):
            max_motion = 0.0
            for j in range(joint_count):
                pose[0, j] = starts[i, j] + (ends[i, j] - starts[i, j]) * (check / check_count)
                max_motion += motion_bounds[j] * abs(pose[0, j] - free_angles[i, j])
            if collided[i] or max_motion < free_distances[i]:
                continue
            distances = compute_distances_kernel(
                chain, shapes, pose, max_distances, spheres[i : i + 1]
            )
            for distance in distances[0]:
                collided[i] |= distance <= 0
