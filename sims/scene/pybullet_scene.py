"""The `Scene` of PyBullet: one world, into which each simulation's state is loaded in turn."""

import tempfile
from pathlib import Path

import numpy as np

from simyard.sims.arm.geometry.meshes import ConvexPiece, make_primitive
from simyard.sims.arm.robot import GRAVITY
from simyard.sims.common.arrays import Array, clip_array, is_finite
from simyard.sims.physics.bullet import disconnect_client, pybullet, set_time_step
from simyard.sims.physics.divergence import DivergenceError
from simyard.sims.scene.pybullet_body import BulletBody
from simyard.sims.scene.pybullet_servos import CompliantServos
from simyard.sims.scene.scene import SceneParameters, SceneState
from simyard.sims.scene.spec import GROUND, Inertial, Link, SceneSpec

_SOLVER_ITERATIONS = 25
_ITERATIONS_PER_COUPLING = 7  # Each slows the convergence of PyBullet's solver.
# Boxes touch only while they overlap, so resolving all of it would make a grasp chatter.
_CONTACT_SLOP = 3e-4  # m
_CONTACT_DISTANCE = 5e-4  # m. PyBullet also reports pairs that are only near each other.
_GROUND_SIZE = 400.0, 400.0, 1.0
_STATIC_FILTER = 2, ~2  # Collision group and mask
_DYNAMIC_FILTER = 1, ~0


class PyBulletScene:
    """A world takes 35 MB, so the batch shares one. No contact is cached from step to step.

    With `spec.compensates_gravity`, a servo is a motor constraint with the same time constant and
    effort limit as in MuJoCo. Unlike there, it does not yield to loads below that limit. Otherwise
    it yields as in MuJoCo, at the cost of a Python call for each substep.
    """

    def __init__(self, spec: SceneSpec, count: int) -> None:
        self.spec = spec
        self.state = SceneState.allocate(spec, count)
        self.parameters = SceneParameters.allocate(spec, count)
        self._client = client = pybullet.connect(pybullet.DIRECT)
        set_time_step(client, spec.period, spec.substep_count)
        pybullet.setGravity(0, 0, -GRAVITY, client)
        coupling_count = len(spec.joints) - len(spec.servos)
        pybullet.setPhysicsEngineParameter(
            numSolverIterations=_SOLVER_ITERATIONS + _ITERATIONS_PER_COUPLING * coupling_count,
            deterministicOverlappingPairs=1,
            contactSlop=_CONTACT_SLOP,
            enableFileCaching=0,
            physicsClientId=client,
        )
        with tempfile.TemporaryDirectory() as directory:
            self._load_bodies(Path(directory))
        self._loaded_key = b""
        self._objects = [variants[0] for variants in self._object_variants]

        joints = spec.joints
        servos = [spec.servos[joint.servo_index] for joint in joints]
        self._servo_indices = np.array([joint.servo_index for joint in joints])
        self._ratios = np.array([joint.ratio for joint in joints])
        self._driven_joints = spec.get_driven_joints()
        self._joint_ids = self._robot.link_ids[1:]
        self._target_bounds = np.array([(servo.low, servo.high) for servo in spec.servos]).T
        timestep = spec.period / spec.substep_count
        self._position_gains = [
            timestep / max(servo.damping / servo.stiffness, timestep) for servo in servos
        ]
        # Coupled joints each have a motor, with equal efforts that add up to the servo's.
        travels = np.bincount(self._servo_indices, np.abs(self._ratios))[self._servo_indices]
        efforts = np.array([servo.max_effort for servo in servos]) / travels
        self._motor_forces = (efforts / spec.substep_count).tolist()
        self._add_couplings()
        self._compliant_servos = (
            None if spec.compensates_gravity else CompliantServos(client, self._robot, spec)
        )
        # Coupled joints deviate slightly from their ratios, so each has its own state.
        self._joint_states = np.zeros((count, 2, len(joints), 1))

    def reset(self, indices: Array) -> None:
        self.state.stop_motion(indices)
        positions = self.state.joint_positions[indices][:, self._servo_indices] * self._ratios
        self._joint_states[indices, 0, :, 0] = positions
        self._joint_states[indices, 1] = 0

    def step(self, indices: Array, targets: Array) -> None:
        state = self.state
        if not self._compliant_servos:  # The motors enforce the joint limits too.
            targets = clip_array(targets, *self._target_bounds)
        targets = targets[:, self._servo_indices] * self._ratios
        for index, joint_targets in zip(indices.tolist(), targets.tolist(), strict=True):
            self._load_parameters(index)
            self._load_state(index)
            if self._compliant_servos:
                self._compliant_servos.step(joint_targets)
            else:
                self._step_rigid_servos(joint_targets)
            self._read_state(index)
        driven = self._joint_states[indices][:, :, self._driven_joints, 0]
        driven /= self._ratios[self._driven_joints]
        state.joint_positions[indices] = driven[:, 0]
        state.joint_velocities[indices] = driven[:, 1]
        for array in state:
            if not is_finite(array):
                index = np.argwhere(~np.isfinite(array))[0, 0]
                raise DivergenceError(int(index), "Its state has a NaN or an infinite value.")

    def close(self) -> None:
        self._client = disconnect_client(self._client)

    def _step_rigid_servos(self, joint_targets: list[float]) -> None:
        pybullet.setJointMotorControlArray(
            self._robot.id,
            self._joint_ids,
            pybullet.POSITION_CONTROL,
            targetPositions=joint_targets,
            forces=self._motor_forces,
            positionGains=self._position_gains,
            physicsClientId=self._client,
        )
        pybullet.stepSimulation(self._client)

    def _load_bodies(self, directory: Path) -> None:
        spec = self.spec
        client = self._client
        self._robot = BulletBody(
            client, _add_armatures(spec), directory, is_fixed=not spec.has_floating_base
        )
        # A plane would give a pair only one contact point a substep.
        slab = make_primitive("box", _GROUND_SIZE)
        offset = 0, 0, spec.ground_height - _GROUND_SIZE[2] / 2
        ground = Link(
            "ground",
            Inertial(0.0, np.zeros(3), np.zeros((3, 3))),
            [ConvexPiece(slab.points + offset)],
        )
        self._ground_id = BulletBody(client, [ground], directory, is_fixed=True).id
        self._object_variants = []
        for item in spec.objects:
            variants = []
            for scale in spec.size_scales:
                pieces, mass, inertia, _ = item.resize(scale)
                link = Link("object", Inertial(mass, np.zeros(3), inertia), pieces)
                variants.append(BulletBody(client, [link], directory, is_fixed=False))
                variants[-1].set_enabled(False)
            self._object_variants.append(variants)

    def _add_couplings(self) -> None:
        origin = 0, 0, 0
        for index, servo_index in enumerate(self._servo_indices):
            driven = self._driven_joints[servo_index]
            if index == driven:
                continue
            links = self._robot.id, self._joint_ids[index], self._robot.id, self._joint_ids[driven]
            constraint_id = pybullet.createConstraint(
                *links, pybullet.JOINT_GEAR, (1, 0, 0), origin, origin, physicsClientId=self._client
            )
            pybullet.changeConstraint(
                constraint_id,
                gearRatio=-self._ratios[index] / self._ratios[driven],
                erp=0.5,
                maxForce=1e9,
                physicsClientId=self._client,
            )

    def _load_parameters(self, index: int) -> None:
        key = self.parameters.get_key(index)
        if key == self._loaded_key:
            return
        self._loaded_key = key
        masses, frictions, size_indices, link_scales = (a[index].tolist() for a in self.parameters)
        self._robot.scale_masses(link_scales)
        for k, variants in enumerate(self._object_variants):
            self._objects[k].set_enabled(False)
            self._objects[k] = body = variants[size_indices[k]]
            body.set_enabled(True)
            body.scale_masses([masses[k] / self.spec.objects[k].mass])
            body.set_friction(frictions[k])

    def _load_state(self, index: int) -> None:
        state = self.state
        robot = self._robot
        positions, velocities = self._joint_states[index].tolist()
        pybullet.resetJointStatesMultiDof(
            robot.id, self._joint_ids, positions, velocities, self._client
        )
        if self.spec.has_floating_base:
            robot.write_state(state.base_poses[index], state.base_velocities[index])
        for k, body in enumerate(self._objects):
            body.write_state(state.object_poses[index, k], state.object_velocities[index, k])
        # Setting a body's filter discards its cached contacts, which are another simulation's.
        pybullet.setCollisionFilterGroupMask(self._ground_id, -1, *_STATIC_FILTER, self._client)
        for body in self._objects:
            pybullet.setCollisionFilterGroupMask(body.id, -1, *_DYNAMIC_FILTER, self._client)

    def _read_state(self, index: int) -> None:
        state = self.state
        robot = self._robot
        readings = pybullet.getJointStates(robot.id, self._joint_ids, self._client)
        self._joint_states[index, :, :, 0] = list(zip(*readings, strict=True))[:2]
        if self.spec.has_floating_base:
            state.base_poses[index], state.base_velocities[index] = robot.read_state()
        for k, body in enumerate(self._objects):
            state.object_poses[index, k], state.object_velocities[index, k] = body.read_state()
        if self.spec.contact_sensors:
            points = pybullet.getContactPoints(robot.id, physicsClientId=self._client)
            pairs = {(point[3], point[2]) for point in points if point[8] < _CONTACT_DISTANCE}
            state.contacts[index] = [
                (robot.link_ids[link], self._ground_id if k == GROUND else self._objects[k].id)
                in pairs
                for link, k in self.spec.contact_sensors
            ]


def _add_armatures(spec: SceneSpec) -> list[Link]:
    """Return the links with coupled hinges' armatures as inertia, which the solver needs."""
    links = spec.links[:1]
    joint_counts = np.bincount([joint.servo_index for joint in spec.joints])
    for link, joint, armature in zip(
        spec.links[1:], spec.joints, spec.get_joint_armatures(), strict=True
    ):
        inertial = link.inertial
        if joint_counts[joint.servo_index] > 1 and not joint.is_prismatic:
            inertial = inertial._replace(inertia=inertial.inertia + armature * np.eye(3))
        links.append(link._replace(inertial=inertial))
    return links
