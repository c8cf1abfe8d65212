"""`sims.arm.kinematics` as ONNX nodes, in float32. A vector is a row, [batch, 1, n]."""

import numpy as np

from simyard.controllers.policies.onnx.graph_builder import SymbolicTensor
from simyard.sims.arm.robot import KinematicChain
from simyard.sims.common.arrays import Array

# (a x b)[k] is the sum of a[i] * b[j] * _LEVI_CIVITA[i, j, k].
_LEVI_CIVITA = np.cross(np.eye(3)[:, None], np.eye(3))


def build_tool_kinematics(
    chain: KinematicChain, angles: SymbolicTensor
) -> tuple[SymbolicTensor, SymbolicTensor]:
    """Return the tool's pose [batch, 3, 4], and the transposed Jacobian [batch, joints, 6]."""
    graph = angles.graph
    body_count = chain.tool_frame
    gearing = np.zeros((len(chain.low), body_count))
    gearing[chain.dof_indices[:body_count], range(body_count)] = chain.gear_ratios[:body_count]
    body_angles = (angles @ to_float32(gearing)).reshape_batch(body_count, 1, 1)
    terms = body_angles.apply_op("Sin"), body_angles.apply_op("Cos") - 1, body_angles
    coefficients = [_get_transform_coefficients(chain, body) for body in range(body_count)]
    transforms = graph.add_node("Concat", *terms, axis=3) @ to_float32(coefficients)
    transforms = transforms.reshape_batch(body_count, 4, 4) + to_float32(np.eye(4))
    frames = [transforms.gather([0], axis=1).gather(range(3), axis=2)]
    for body in range(1, body_count):
        frames.append(frames[-1] @ transforms.gather([body], axis=1))
    pose = frames[-1].reshape_batch(3, 4) @ to_float32(np.vstack([chain.tool_pose, (0, 0, 0, 1)]))
    # A joint's own motion leaves its axis, and a revolute joint's pivot, in place.
    stacked_frames = graph.add_node("Concat", *frames, axis=1)
    axes, pivots = (
        (
            stacked_frames @ to_float32(np.insert(vectors[:body_count], 3, w, axis=1)[..., None])
        ).reshape_batch(body_count, 3)
        for vectors, w in ((chain.axes, 0), (chain.pivots, 1))
    )
    is_prismatic = chain.is_prismatic[:body_count, None].astype(bool)
    levers = get_position(pose) - pivots
    linear = graph.add_node("Where", is_prismatic, axes, _build_cross(axes, levers))
    angular = graph.add_node("Where", is_prismatic, 0.0, axes)
    twists = graph.add_node("Concat", linear, angular, axis=2)
    return pose, graph.add_node("MatMul", to_float32(gearing), twists)


def get_position(pose: SymbolicTensor) -> SymbolicTensor:
    return pose.gather([3], axis=2).transpose()


def build_rotation_error(goal_axes: SymbolicTensor, pose: SymbolicTensor) -> SymbolicTensor:
    """Return the rotation vector from `pose` to a frame, given its x and y axes [batch, 1, 6]."""
    x_axis, y_axis = goal_axes.gather(range(3), axis=2), goal_axes.gather(range(3, 6), axis=2)
    axes = pose.graph.add_node("Concat", x_axis, y_axis, _build_cross(x_axis, y_axis), axis=1)
    products = (pose.gather(range(3), axis=2) @ axes).reshape_batch(1, 9)
    sine = products @ to_float32(_LEVI_CIVITA.reshape(9, 3) / 2)
    cosine = products @ to_float32(np.eye(3).reshape(9, 1) / 2) - 0.5
    length = sine.apply_op("ReduceL2", axes=[2]).apply_op("Max", 1e-12)
    # The opset has no atan2. With length > 0, atan2(length, cosine) is this, in [0, pi].
    arctangent = (length / cosine).apply_op("Atan")
    angle = cosine.apply_op("Less", 0.0).apply_op("Where", arctangent + np.pi, arctangent)
    return sine * (angle / length)


def build_damped_least_squares(
    jacobian: SymbolicTensor, error: SymbolicTensor, weights: SymbolicTensor, damping: Array
) -> SymbolicTensor:
    """Return W J' (J W J' + diag(damping^2))^-1 error. `jacobian` is J', and `weights` is W."""
    size = len(damping)
    weighted = jacobian.transpose() * weights
    matrix = weighted @ jacobian + to_float32(np.diag(damping**2))
    system = matrix.graph.add_node("Concat", matrix, error.transpose(), axis=2)
    # Gauss-Jordan needs no pivoting here, since the matrix is positive definite.
    for pivot, unit_column in enumerate(to_float32(np.eye(size)[..., None])):
        row = system.gather([pivot], axis=1)
        row = row / row.gather([pivot], axis=2)
        system = system - (system.gather([pivot], axis=2) - unit_column) * row
    return system.gather([size], axis=2).transpose() @ weighted


def to_float32(values: object) -> Array:
    return np.asarray(values, np.float32)


def _get_transform_coefficients(chain: KinematicChain, body: int) -> Array:
    """Return C [3, 16] with which the joint's 4x4 transform is I + (sin, cos - 1, angle) @ C."""
    coefficients = np.zeros((3, 4, 4))
    axis = chain.axes[body]
    if chain.is_prismatic[body]:
        coefficients[2, :3, 3] = axis
    else:
        skew = np.cross(np.eye(3), axis)
        coefficients[:2, :3, :3] = skew, -skew @ skew
        coefficients[:2, :3, 3] = -coefficients[:2, :3, :3] @ chain.pivots[body]
    return coefficients.reshape(3, 16)


def _build_cross(a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
    a1, a2, b1, b2 = (v.gather(order, axis=2) for v in (a, b) for order in ([1, 2, 0], [2, 0, 1]))
    return a1 * b2 - a2 * b1
