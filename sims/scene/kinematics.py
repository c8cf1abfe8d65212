"""The frames of a scene's links and objects, for rendering."""

import numpy as np

from simyard.sims.arm.kinematics import compute_forward_kinematics
from simyard.sims.arm.robot import KinematicChain
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.scene.rotations import to_rotation_matrices
from simyard.sims.scene.scene import Scene
from simyard.sims.scene.spec import SceneSpec


class SceneKinematics:
    def __init__(self, spec: SceneSpec) -> None:
        self._size_scales = spec.size_scales
        joints = spec.joints
        self._chain = KinematicChain(
            axes=np.array([joint.axis for joint in joints], float),
            pivots=np.array([joint.pivot for joint in joints], float),
            is_prismatic=np.array([joint.is_prismatic for joint in joints]),
            dof_indices=np.array([joint.servo_index for joint in joints]),
            gear_ratios=np.array([joint.ratio for joint in joints], float),
            tool_pose=np.eye(3, 4),
            low=np.array([servo.low for servo in spec.servos], float),
            high=np.array([servo.high for servo in spec.servos], float),
            parents=np.array([joint.parent for joint in joints]),
            tool_frame=0,
        )

    def compute_body_frames(self, scene: Scene, indices: Array) -> Array:
        """Return [len(indices), links + objects, 3, 4]. An object's frame includes its scale."""
        state = scene.state
        base_frames = _to_frames(state.base_poses[indices, None])
        link_frames = _compute_link_frames(self._chain, state.joint_positions[indices])
        link_frames = base_frames[..., :3] @ link_frames
        link_frames[..., 3] += base_frames[..., 3]
        object_frames = _to_frames(state.object_poses[indices])
        scales = np.take(self._size_scales, scene.parameters.size_indices[indices])
        object_frames[..., :3] *= scales[..., None, None]
        return np.concatenate([link_frames, object_frames], axis=1)


@jit_cached
def _compute_link_frames(chain: KinematicChain, positions: Array) -> Array:
    frames = np.empty((len(positions), len(chain.axes) + 1, 3, 4))
    for i in range(len(positions)):
        compute_forward_kinematics(chain, positions[i], frames[i])
    return frames


def _to_frames(poses: Array) -> Array:
    return np.concatenate([to_rotation_matrices(poses[..., 3:]), poses[..., :3, None]], axis=-1)
