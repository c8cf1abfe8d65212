"""The distance between two convex hulls, by GJK (Gilbert, Johnson and Keerthi 1988)."""

import math

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.jit.vec3 import (
    ZERO,
    Vec3,
    add_scaled,
    dot,
    get_row,
    rotate_inverse,
    transform_point,
)

_MAX_ITERATIONS = 32
_TOLERANCE_METERS = 1e-5


@jit_cached
def get_min_support_point(points: Array, frame: Array, direction: Vec3) -> Vec3:
    """Return the point, transformed by `frame`, with the smallest projection on `direction`."""
    local_direction = rotate_inverse(frame, direction)
    best_index = 0
    min_projection = math.inf
    for index in range(len(points)):
        projection = dot(get_row(points, index), local_direction)
        if projection < min_projection:
            best_index = index
            min_projection = projection
    return transform_point(frame, get_row(points, best_index))


@jit_cached
def compute_hull_distance(
    first_points: Array,
    first_frame: Array,
    second_points: Array,
    second_frame: Array,
    v: Vec3,
    cutoff: float,
) -> float:
    """Return a lower bound on the distance, which is exact if it is between 0 and `cutoff`.

    `v` is the initial search direction, from the second hull to the first.
    """
    lower_bound = -math.inf
    a = b = c = v
    for iteration in range(_MAX_ITERATIONS):
        length = math.sqrt(dot(v, v))
        if length < _TOLERANCE_METERS:
            return 0.0
        support = add_scaled(
            get_min_support_point(first_points, first_frame, v),
            get_min_support_point(second_points, second_frame, add_scaled(ZERO, v, -1.0)),
            -1.0,
        )
        lower_bound = max(lower_bound, dot(support, v) / length)
        if lower_bound >= cutoff or (iteration and length - lower_bound < _TOLERANCE_METERS):
            break
        if not iteration:
            v = a = b = c = support
            continue
        # Keep the nearest of the three triangles that contain the new support point.
        v = _get_nearest_on_simplex(a, b, support)
        nearest_bc = _get_nearest_on_simplex(b, c, support)
        nearest_ca = _get_nearest_on_simplex(c, a, support)
        if dot(v, v) <= min(dot(nearest_bc, nearest_bc), dot(nearest_ca, nearest_ca)):
            c = support
        elif dot(nearest_bc, nearest_bc) <= dot(nearest_ca, nearest_ca):
            v = nearest_bc
            a = support
        else:
            v = nearest_ca
            b = support
    return lower_bound


@jit_cached
def get_nearest_on_segment(a: Vec3, b: Vec3) -> Vec3:
    """Return the segment's nearest point to the origin."""
    edge = add_scaled(b, a, -1.0)
    return add_scaled(a, edge, min(max(-dot(a, edge) / (dot(edge, edge) + 1e-300), 0.0), 1.0))


@jit_cached
def get_nearest_on_triangle(a: Vec3, b: Vec3, c: Vec3) -> Vec3:
    """Return the triangle's nearest point to the origin."""
    candidate = _get_nearest_on_simplex(a, b, c)
    on_edge = get_nearest_on_segment(a, b)
    return candidate if dot(candidate, candidate) < dot(on_edge, on_edge) else on_edge


@jit_cached
def _get_nearest_on_simplex(a: Vec3, b: Vec3, support: Vec3) -> Vec3:
    """Return the triangle's nearest point to the origin, skipping the already tested edge ab."""
    u, w = add_scaled(a, support, -1.0), add_scaled(b, support, -1.0)
    uu, uw, ww, nu, nw = dot(u, u), dot(u, w), dot(w, w), dot(support, u), dot(support, w)
    determinant = uu * ww - uw * uw
    s, t = uw * nw - ww * nu, uw * nu - uu * nw
    if determinant > 1e-12 * uu * ww and s >= 0 and t >= 0 and s + t <= determinant:
        return add_scaled(add_scaled(support, u, s / determinant), w, t / determinant)
    on_edge_a, on_edge_b = get_nearest_on_segment(support, a), get_nearest_on_segment(support, b)
    return on_edge_a if dot(on_edge_a, on_edge_a) < dot(on_edge_b, on_edge_b) else on_edge_b
