"""Collision distances from an arm to the floor, to itself and to obstacles.

Any collision ends an episode, so contact forces are never needed. The broad phase, a bounding
capsule around each convex piece, culls nearly every pair. The narrow phase runs GJK on the rest.
Obstacles are spheres: arrays [n, obstacles, 4] of centers and radii.
"""

import math

import numpy as np

from simyard.sims.arm.geometry.gjk import (
    compute_hull_distance,
    get_min_support_point,
    get_nearest_on_segment,
)
from simyard.sims.arm.kinematics import compute_forward_kinematics
from simyard.sims.arm.robot import FLOOR, CollisionShapes, KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.jit.vec3 import ZERO, add_scaled, dot, get_row, set_row, transform_point


def compute_distances(
    chain: KinematicChain,
    shapes: CollisionShapes,
    angles: Array,
    max_distance: Array | float,
    spheres: Array | None = None,
) -> Array:
    """Return distances [n, pairs + 1] in m: for each pair of shapes, then the nearest obstacle.

    A distance is exact between 0 and its entry of `max_distance`. Outside that interval, the result
    is only guaranteed to lie on the same side of it.
    """
    max_distances = np.empty(len(shapes.pairs) + 1)
    max_distances[:] = max_distance
    spheres = np.empty((len(angles), 0, 4)) if spheres is None else np.ascontiguousarray(spheres)
    return compute_distances_kernel(
        chain, shapes, np.ascontiguousarray(angles), max_distances, spheres
    )


def is_in_collision(
    chain: KinematicChain, shapes: CollisionShapes, angles: Array, spheres: Array | None = None
) -> Array:
    """Return whether each configuration in `angles` [n, joints] collides."""
    return np.asarray((compute_distances(chain, shapes, angles, 1e-9, spheres) <= 0).any(axis=1))


def fit_capsule(points: Array) -> tuple[Array, float]:
    """Return the endpoints and radius of a bounding capsule along the principal axis."""
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    centered = points - points.mean(axis=0)
    direction = np.linalg.eigh(centered.T @ centered)[1][:, -1]
    axial = (points - center) @ direction
    radial = np.linalg.norm(points - center - np.outer(axial, direction), axis=1)
    cap_height = np.sqrt(radial.max() ** 2 - radial**2)
    extent = [(axial + cap_height).min(), (axial - cap_height).max()]
    return center + np.outer(extent, direction), float(radial.max())


@jit_cached
def compute_distances_kernel(
    chain: KinematicChain,
    shapes: CollisionShapes,
    angles: Array,
    max_distance: Array,
    spheres: Array,
) -> Array:
    points = shapes.points
    offsets = shapes.point_offsets
    paddings = shapes.paddings
    body_indices = shapes.body_indices
    radii = shapes.capsule_radii
    piece_count = len(body_indices)
    pair_count = len(shapes.pairs)
    distances = np.empty((len(angles), pair_count + 1))
    frames = np.empty((len(chain.axes) + 1, 3, 4))
    center = np.empty((1, 3))
    capsule_centers = np.empty((piece_count, 3))
    half_axes = np.empty((piece_count, 3))
    for i in range(len(angles)):
        compute_forward_kinematics(chain, angles[i], frames)
        for a in range(piece_count):
            endpoints = shapes.capsule_endpoints[a]
            first_end = transform_point(frames[body_indices[a]], get_row(endpoints, 0))
            second_end = transform_point(frames[body_indices[a]], get_row(endpoints, 1))
            half_axis = add_scaled(ZERO, add_scaled(second_end, first_end, -1.0), 0.5)
            set_row(capsule_centers, a, add_scaled(first_end, half_axis, 1.0))
            set_row(half_axes, a, half_axis)
        for pair in range(pair_count):
            a, b = shapes.pairs[pair, 0], shapes.pairs[pair, 1]
            if b == FLOOR:
                separation = (
                    capsule_centers[a, 2] - abs(half_axes[a, 2]) - radii[a] - shapes.floor_height[0]
                )
                if separation < max_distance[pair]:
                    hull = points[offsets[a] : offsets[a + 1]]
                    lowest = get_min_support_point(hull, frames[body_indices[a]], (0.0, 0.0, 1.0))
                    separation = lowest[2] - paddings[a] - shapes.floor_height[0]
            else:
                # The capsules' separation along the line between their centers.
                direction = add_scaled(
                    get_row(capsule_centers, a), get_row(capsule_centers, b), -1.0
                )
                projection = abs(dot(direction, get_row(half_axes, a))) + abs(
                    dot(direction, get_row(half_axes, b))
                )
                center_distance = math.sqrt(dot(direction, direction)) + 1e-12
                separation = center_distance - projection / center_distance - radii[a] - radii[b]
                if separation < max_distance[pair]:
                    hull = points[offsets[a] : offsets[a + 1]]
                    other_hull = points[offsets[b] : offsets[b + 1]]
                    padding = paddings[a] + paddings[b]
                    frame = frames[body_indices[a]]
                    cutoff = max_distance[pair] + padding
                    separation = (
                        compute_hull_distance(
                            hull, frame, other_hull, frames[body_indices[b]], direction, cutoff
                        )
                        - padding
                    )
            distances[i, pair] = separation
        obstacle_distance = math.inf
        for sphere in range(spheres.shape[1]):
            set_row(center, 0, get_row(spheres[i], sphere))
            for a in range(piece_count):
                direction = add_scaled(get_row(capsule_centers, a), get_row(center, 0), -1.0)
                half_axis = get_row(half_axes, a)
                direction = get_nearest_on_segment(
                    add_scaled(direction, half_axis, -1.0), add_scaled(direction, half_axis, 1.0)
                )
                separation = math.sqrt(dot(direction, direction)) - radii[a] - spheres[i, sphere, 3]
                if separation < min(max_distance[pair_count], obstacle_distance):
                    hull = points[offsets[a] : offsets[a + 1]]
                    padding = paddings[a] + spheres[i, sphere, 3]
                    frame = frames[body_indices[a]]
                    cutoff = max_distance[pair_count] + padding
                    separation = (
                        compute_hull_distance(hull, frame, center, frames[0], direction, cutoff)
                        - padding
                    )
                obstacle_distance = min(obstacle_distance, separation)
        distances[i, pair_count] = obstacle_distance
    return distances
