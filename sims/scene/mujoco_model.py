"""A `SceneSpec` as a MuJoCo model."""

from typing import Any

import mujoco
import numpy as np

from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.arm.robot import GRAVITY
from simyard.sims.scene.shapes import find_primitive, get_hull_vertices
from simyard.sims.scene.spec import GROUND, Inertial, SceneSpec

# MuJoCo's default impedance is relative to mass, and lets a firm grip sink into a light object.
_CONTACT_IMPEDANCE = 0.9, 0.999, 0.001, 0.5, 2
_COUPLING_IMPEDANCE = 0.999, 0.999, 0.001, 0.5, 2
_GEOM_TYPES = {
    "sphere": mujoco.mjtGeom.mjGEOM_SPHERE,
    "capsule": mujoco.mjtGeom.mjGEOM_CAPSULE,
    "box": mujoco.mjtGeom.mjGEOM_BOX,
}


def compile_model(spec: SceneSpec, size_indices: tuple[int, ...]) -> mujoco.MjModel:
    """Return the model whose objects have the sizes `spec.size_scales[size_indices]`.

    Its bodies are named `link{k}` and `object{k}`, and its joints `joint{k}`.
    """
    model_spec = mujoco.MjSpec()
    model_spec.compiler.degree = False
    model_spec.compiler.balanceinertia = True
    model_spec.memory = 2**22
    option = model_spec.option
    option.timestep = spec.period / spec.substep_count
    option.gravity = 0, 0, -GRAVITY
    # Servos and contacts are both implicit in it, which keeps grasps stable at long timesteps.
    option.integrator = mujoco.mjtIntegrator.mjINT_DISCRETE
    option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    option.impratio = 3
    option.tolerance = 1e-6
    default_geom = model_spec.default.geom
    default_geom.solimp = _CONTACT_IMPEDANCE
    default_geom.solref = option.timestep, 1  # The stiffest contact that does not rebound
    model_spec.worldbody.add_geom(
        name="ground",
        type=mujoco.mjtGeom.mjGEOM_PLANE,
        size=(0, 0, 1),
        pos=(0, 0, spec.ground_height),
    )
    _add_robot(model_spec, spec)
    for index, size_index in enumerate(size_indices):
        item = spec.objects[index].resize(spec.size_scales[size_index])
        body = model_spec.worldbody.add_body(name=f"object{index}")
        body.add_freejoint()
        _set_inertial(body, Inertial(item.mass, np.zeros(3), item.inertia))
        for piece in item.pieces:
            # With priority, the object's friction coefficient is that of its contacts.
            _add_geom(model_spec, body, piece, priority=1, friction=(item.friction, 0, 0))
    for link_index, object_index in spec.contact_sensors:
        model_spec.add_sensor(
            type=mujoco.mjtSensor.mjSENS_CONTACT,
            objtype=mujoco.mjtObj.mjOBJ_BODY,
            objname=f"link{link_index}",
            reftype=mujoco.mjtObj.mjOBJ_BODY,
            refname="world" if object_index == GROUND else f"object{object_index}",
            intprm=(1 << mujoco.mjtConDataField.mjCONDATA_FOUND.value, 0, 1),
        )
    return model_spec.compile()


def _add_robot(model_spec: mujoco.MjSpec, spec: SceneSpec) -> None:
    origins = spec.get_link_origins()
    bodies: list[Any] = []
    for index, link in enumerate(spec.links):
        if link.joint:
            parent = link.joint.parent
            body = bodies[parent].add_body(pos=origins[index] - origins[parent])
        else:
            body = model_spec.worldbody.add_body()
        body.name = f"link{index}"
        body.gravcomp = float(spec.compensates_gravity and link.joint is not None)
        _set_inertial(body, link.inertial._replace(center=link.inertial.center - origins[index]))
        for points, padding in link.pieces:
            _add_geom(model_spec, body, ConvexPiece(points - origins[index], padding), contype=0)
        bodies.append(body)
    if spec.has_floating_base:
        bodies[0].add_freejoint()
    _add_joints(model_spec, spec, bodies[1:])


def _add_joints(model_spec: mujoco.MjSpec, spec: SceneSpec, bodies: list[Any]) -> None:
    joints = spec.joints
    driven_joints = spec.get_driven_joints()
    armatures = spec.get_joint_armatures()
    for index, joint in enumerate(joints):
        servo = spec.servos[joint.servo_index]
        joint_types = mujoco.mjtJoint
        element = bodies[index].add_joint(
            name=f"joint{index}",
            type=joint_types.mjJNT_SLIDE if joint.is_prismatic else joint_types.mjJNT_HINGE,
            axis=joint.axis,
            armature=armatures[index],
        )
        driven_index = driven_joints[joint.servo_index]
        if index != driven_index:
            equality = model_spec.add_equality(
                type=mujoco.mjtEq.mjEQ_JOINT,
                name1=element.name,
                name2=f"joint{driven_index}",
                solimp=_COUPLING_IMPEDANCE,
            )
            equality.data[:5] = 0, joint.ratio / joints[driven_index].ratio, 0, 0, 0
            continue
        element.actgravcomp = spec.compensates_gravity
        element.actfrcrange = np.array([-1, 1]) * servo.max_effort / abs(joint.ratio)
        if np.isfinite([servo.low, servo.high]).all():
            element.range = sorted([joint.ratio * servo.low, joint.ratio * servo.high])
    for servo, index in zip(spec.servos, driven_joints, strict=True):
        actuator = model_spec.add_actuator(
            trntype=mujoco.mjtTrn.mjTRN_JOINT, target=f"joint{index}"
        )
        actuator.set_to_position(kp=servo.stiffness, kv=servo.damping)
        actuator.gear[0] = 1 / joints[index].ratio
        actuator.forcerange = -servo.max_effort, servo.max_effort


def _set_inertial(body: Any, inertial: Inertial) -> None:
    body.explicitinertial = True
    body.mass = inertial.mass
    body.ipos = inertial.center
    body.fullinertia = inertial.inertia[(0, 1, 2, 0, 0, 1), (0, 1, 2, 1, 2, 2)]


def _add_geom(model_spec: mujoco.MjSpec, body: Any, piece: ConvexPiece, **attributes: Any) -> None:
    if primitive := find_primitive(piece):
        quaternion = np.empty(4)
        mujoco.mju_mat2Quat(quaternion, primitive.rotation.ravel())
        geom_type = _GEOM_TYPES[primitive.kind]
        body.add_geom(
            type=geom_type, pos=primitive.center, quat=quaternion, size=primitive.size, **attributes
        )
        return
    name = f"mesh{len(model_spec.meshes)}"
    model_spec.add_mesh(name=name, uservert=get_hull_vertices(piece).ravel())
    body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=name, **attributes)
