"""3-vectors as tuples, which Numba keeps in registers. A frame is a [3, 4] rigid transform."""

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached

Vec3 = tuple[float, float, float]
ZERO = (0.0, 0.0, 0.0)


@jit_cached
def get_row(array: Array, index: int) -> Vec3:
    return array[index, 0], array[index, 1], array[index, 2]


@jit_cached
def set_row(array: Array, index: int, v: Vec3) -> None:
    array[index, 0], array[index, 1], array[index, 2] = v


@jit_cached
def add_scaled(a: Vec3, b: Vec3, scale: float) -> Vec3:
    """Return a + scale * b."""
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


@jit_cached
def dot(a: Vec3, b: Vec3) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_cached
def cross(a: Vec3, b: Vec3) -> Vec3:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_cached
def rotate(frame: Array, v: Vec3) -> Vec3:
    return dot(get_row(frame, 0), v), dot(get_row(frame, 1), v), dot(get_row(frame, 2), v)


@jit_cached
def rotate_inverse(frame: Array, v: Vec3) -> Vec3:
    return add_scaled(
        add_scaled(add_scaled(ZERO, get_row(frame, 0), v[0]), get_row(frame, 1), v[1]),
        get_row(frame, 2),
        v[2],
    )


@jit_cached
def transform_point(frame: Array, point: Vec3) -> Vec3:
    return add_scaled(rotate(frame, point), (frame[0, 3], frame[1, 3], frame[2, 3]), 1.0)
