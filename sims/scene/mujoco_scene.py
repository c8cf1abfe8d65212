"""The `Scene` of MuJoCo, which steps all simulations in one `mujoco.batch` call."""

import copy

import mujoco
import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.physics.mujoco_batch import make_batch, step_batch
from simyard.sims.scene.mujoco_model import compile_model
from simyard.sims.scene.rotations import rotate_vectors
from simyard.sims.scene.scene import SceneParameters, SceneState
from simyard.sims.scene.spec import SceneSpec


class MujocoScene:
    """A simulation with its own parameters gets its own model, since meshes cannot be rescaled."""

    def __init__(self, spec: SceneSpec, count: int) -> None:
        self.spec = spec
        self.state = SceneState.allocate(spec, count)
        self.parameters = SceneParameters.allocate(spec, count)
        size_indices = (0,) * len(spec.objects)
        model = compile_model(spec, size_indices)
        self._models_by_sizes = {size_indices: model}
        self._models = [model] * count
        self._parameter_keys = [self.parameters.get_key(0)] * count
        self._scratch_data = mujoco.MjData(model)
        self._batch = batch = make_batch(model, count)
        self._qpos = batch.bind("qpos")
        self._qvel = batch.bind("qvel")
        self._ctrl = batch.bind("ctrl")
        self._sensor_data = batch.bind("sensordata") if spec.contact_sensors else None

        joints = spec.joints
        elements = [model.joint(f"joint{index}") for index in range(len(joints))]
        driven_joints = spec.get_driven_joints()
        self._qpos_columns = np.array([element.qposadr[0] for element in elements])
        self._servo_indices = np.array([joint.servo_index for joint in joints])
        self._ratios = np.array([joint.ratio for joint in joints])
        self._driven_qpos_columns = self._qpos_columns[driven_joints]
        self._driven_qvel_columns = np.array([elements[k].dofadr[0] for k in driven_joints])
        self._driven_ratios = self._ratios[driven_joints]
        self._link_ids = [model.body(f"link{index}").id for index in range(len(spec.links))]
        self._object_ids = [model.body(f"object{index}").id for index in range(len(spec.objects))]
        # The objects' free joints follow the robot's joints.
        self._first_object_qpos = model.nq - 7 * len(spec.objects)
        self._first_object_qvel = model.nv - 6 * len(spec.objects)

    def reset(self, indices: Array) -> None:
        self._update_models(indices)
        state = self.state
        state.stop_motion(indices)
        self._batch.reset(indices, stage=mujoco.mjtStage.mjSTAGE_NONE)
        joint_positions = state.joint_positions[indices][:, self._servo_indices] * self._ratios
        self._qpos[indices[:, None], self._qpos_columns] = joint_positions
        object_poses = state.object_poses[indices].reshape(len(indices), -1)
        self._qpos[indices, self._first_object_qpos :] = object_poses
        if self.spec.has_floating_base:
            self._qpos[indices, :7] = state.base_poses[indices]

    def step(self, indices: Array, targets: Array) -> None:
        self._ctrl[indices] = targets
        step_batch(self._batch, indices, self.spec.substep_count)
        state = self.state
        qpos = self._qpos[indices]
        qvel = self._qvel[indices]
        state.joint_positions[indices] = qpos[:, self._driven_qpos_columns] / self._driven_ratios
        state.joint_velocities[indices] = qvel[:, self._driven_qvel_columns] / self._driven_ratios
        if self.spec.objects:
            poses = qpos[:, self._first_object_qpos :].reshape(len(indices), -1, 7)
            velocities = qvel[:, self._first_object_qvel :].reshape(len(indices), -1, 6)
            state.object_poses[indices] = poses
            state.object_velocities[indices] = _to_world_axes(poses, velocities)
        if self.spec.has_floating_base:
            state.base_poses[indices] = qpos[:, :7]
            state.base_velocities[indices] = _to_world_axes(qpos[:, :7], qvel[:, :6])
        if self._sensor_data is not None:
            state.contacts[indices] = self._sensor_data[indices] > 0

    def close(self) -> None:
        """The batch is freed with this object."""

    def _update_models(self, indices: Array) -> None:
        has_changed = False
        for index in indices.tolist():
            key = self.parameters.get_key(index)
            if key != self._parameter_keys[index]:
                self._parameter_keys[index] = key
                self._models[index] = self._build_model(index)
                has_changed = True
        if has_changed:
            self._batch.set_models(self._models)

    def _build_model(self, index: int) -> mujoco.MjModel:
        masses, frictions, size_indices, link_scales = (array[index] for array in self.parameters)
        sizes = tuple(size_indices.tolist())
        if sizes not in self._models_by_sizes:
            self._models_by_sizes[sizes] = compile_model(self.spec, sizes)
        model = copy.copy(self._models_by_sizes[sizes])
        mass_scales = np.ones(model.nbody)
        mass_scales[self._link_ids] = link_scales
        mass_scales[self._object_ids] = masses / model.body_mass[self._object_ids]
        model.body_mass *= mass_scales
        model.body_inertia *= mass_scales[:, None]
        for body_id, friction in zip(self._object_ids, frictions, strict=True):
            model.geom_friction[model.geom_bodyid == body_id, 0] = friction
        mujoco.mj_setConst(model, self._scratch_data)
        return model


def _to_world_axes(poses: Array, velocities: Array) -> Array:
    """A free joint's angular velocity is in the body's axes."""
    angular = rotate_vectors(poses[..., 3:], velocities[..., 3:])
    return np.concatenate([velocities[..., :3], angular], axis=-1)
