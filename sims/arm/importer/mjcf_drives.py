"""Reduce an MJCF model's actuators to joint limits, and its constraints to joint ratios."""

from typing import Any, NamedTuple

import mujoco
import numpy as np

from simyard.sims.common.arrays import Array

_CONSTRAINT_WEIGHT = 1e3
_CONTINUITY_WEIGHT = 1e-3
_SAMPLE_COUNT = 9
_LINEARITY_TOLERANCE = 1e-3  # rad or m
_EQUALITY = mujoco.mjtEq
_TRANSMISSION = mujoco.mjtTrn
_SCALAR_JOINT_TYPES = (int(mujoco.mjtJoint.mjJNT_HINGE), int(mujoco.mjtJoint.mjJNT_SLIDE))


class Coupling(NamedTuple):
    """A joint's position is `ratio` times that of the joint `driver`, plus `offset`."""

    driver: int | None = None
    ratio: float = 1.0
    offset: float = 0.0
    is_nonlinear: bool = False


class JointActuation:
    """Each array has one row for each joint of `model`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.actuators: list[set[int]] = [set() for _ in range(model.njnt)]
        self.efforts = np.zeros(model.njnt)
        self.armatures = model.dof_armature[model.jnt_dofadr]
        self.dampings = model.dof_damping[model.jnt_dofadr]
        self.ranges = np.where(model.jnt_limited[:, None], model.jnt_range, [-np.inf, np.inf])
        for actuator in range(model.nactuator):
            self._add_actuator(actuator)
        for joint in np.flatnonzero(model.jnt_actfrclimited):
            limit = _get_symmetric_limit(model.jnt_actfrcrange[joint])
            self.efforts[joint] = min(self.efforts[joint] or np.inf, limit)
        self.efforts[np.isinf(self.efforts)] = 0
        is_lock = (model.eq_type == _EQUALITY.mjEQ_JOINT) & (model.eq_obj2id < 0)
        for equality in np.flatnonzero(is_lock & model.eq_active0):
            joint = model.eq_obj1id[equality]
            self.ranges[joint] = model.qpos0[model.jnt_qposadr[joint]] + model.eq_data[equality, 0]

    def _add_actuator(self, actuator: int) -> None:
        model = self._model
        target = model.actuator_trnid[actuator, 0]
        gear = model.actuator_gear[model.actuator_outadr[actuator], 0]
        transmission = _TRANSMISSION(model.actuator_trntype[actuator])
        is_direct = transmission in (_TRANSMISSION.mjTRN_JOINT, _TRANSMISSION.mjTRN_JOINTINPARENT)
        if not gear or not (is_direct or transmission == _TRANSMISSION.mjTRN_TENDON):
            return
        force = np.inf
        if model.actuator_forcelimited[actuator]:
            force = _get_symmetric_limit(model.actuator_forcerange[actuator])
        control = model.actuator_ctrladr[actuator]
        has_fixed_gain = model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_FIXED
        is_integrator = model.actuator_dyntype[actuator] == mujoco.mjtDyn.mjDYN_INTEGRATOR
        if has_fixed_gain and not is_integrator and model.actuator_ctrllimited[control]:
            forces = model.actuator_gainprm[actuator, 0] * model.actuator_ctrlrange[control]
            bias = model.actuator_biasprm[actuator]
            if model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_NONE or not bias.any():
                force = min(force, _get_symmetric_limit(forces))
            elif is_direct and bias[1] < 0 and not model.jnt_limited[target]:
                # A position servo cannot be commanded beyond its control range.
                self.ranges[target] = np.sort((forces + bias[0]) / -bias[1] / gear)
        effort = force * abs(gear)
        if not is_direct and model.tendon_actfrclimited[target]:
            effort = min(effort, _get_symmetric_limit(model.tendon_actfrcrange[target]))
        moments = {target: 1.0} if is_direct else _get_tendon_joints(model, target)
        for joint, moment in moments.items():
            self.actuators[joint].add(actuator)
            self.efforts[joint] += effort * abs(moment)
            self.armatures[joint] += model.actuator_armature[actuator] * (gear * moment) ** 2
            self.dampings[joint] += model.actuator_damping[actuator] * (gear * moment) ** 2


def find_couplings(model: Any, actuation: JointActuation, bodies: set[int]) -> dict[int, Coupling]:
    """Return the coupling of each joint that the equality constraints among `bodies` determine."""
    groups: list[tuple[set[int], set[int]]] = []  # Joints, and the equalities between them
    for equality in np.flatnonzero(model.eq_active0).tolist():
        joints = _get_constrained_joints(model, equality, bodies)
        equalities = {equality}
        for group in [group for group in groups if group[0] & joints]:
            groups.remove(group)
            joints |= group[0]
            equalities |= group[1]
        if len(joints) > 1:
            groups.append((joints, equalities))
    couplings: dict[int, Coupling] = {}
    for joints, equalities in groups:
        couplings |= _sweep_mechanism(model, actuation, sorted(joints), sorted(equalities))
    return couplings


def _get_symmetric_limit(bounds: Array) -> float:
    """Return the magnitude that is available in both directions, or in the only one."""
    magnitudes = np.abs(bounds)
    return float(magnitudes.min() if bounds[0] * bounds[1] < 0 else magnitudes.max())


def _get_tendon_joints(model: Any, tendon: int) -> dict[int, float]:
    """Return the coefficient of each joint of a fixed tendon. A spatial tendon has none."""
    start = model.tendon_adr[tendon]
    return {
        int(model.wrap_objid[wrap]): float(model.wrap_prm[wrap])
        for wrap in range(start, start + model.tendon_num[tendon])
        if model.wrap_type[wrap] == mujoco.mjtWrap.mjWRAP_JOINT and model.wrap_prm[wrap]
    }


def _get_constrained_joints(model: Any, equality: int, bodies: set[int]) -> set[int]:
    kind = _EQUALITY(model.eq_type[equality])
    ends = [int(x) for x in (model.eq_obj1id[equality], model.eq_obj2id[equality]) if x >= 0]
    joints: set[int] = set()
    if kind == _EQUALITY.mjEQ_JOINT:
        joints = set(ends)
    elif kind == _EQUALITY.mjEQ_TENDON:
        joints = {joint for tendon in ends for joint in _get_tendon_joints(model, tendon)}
    elif kind in (_EQUALITY.mjEQ_CONNECT, _EQUALITY.mjEQ_WELD):
        if model.eq_objtype[equality] == mujoco.mjtObj.mjOBJ_SITE:
            ends = model.site_bodyid[ends].tolist()
        if not bodies.issuperset(ends):
            return set()
        for body in ends:  # The loop has the joints that are above exactly one of its ends.
            while body:
                joints ^= set(np.flatnonzero(model.jnt_bodyid == body).tolist())
                body = model.body_parentid[body]
    return {
        joint
        for joint in joints
        if model.jnt_type[joint] in _SCALAR_JOINT_TYPES and model.jnt_bodyid[joint] in bodies
    }


def _sweep_mechanism(
    model: Any, actuation: JointActuation, joints: list[int], equalities: list[int]
) -> dict[int, Coupling]:
    """Move one joint over its range, solve for the others' static positions, and fit lines.

    An underactuated linkage, such as an adaptive gripper's, rests where its springs and joint
    limits hold it.
    """
    from scipy.optimize import least_squares

    ranges = actuation.ranges
    driver = min(joints, key=lambda x: (not actuation.actuators[x], np.isinf(ranges[x, 0])))
    followers = [joint for joint in joints if joint != driver]
    addresses = model.jnt_qposadr[followers]
    is_loop = np.isin(
        model.eq_type[equalities], [_EQUALITY.mjEQ_CONNECT, _EQUALITY.mjEQ_WELD]
    ).any()
    is_bounded = is_loop & (ranges[followers, 0] < ranges[followers, 1])
    bounds = np.where(is_bounded[:, None], ranges[followers], [-np.inf, np.inf]).T
    spring_weights = np.sqrt(model.jnt_stiffness[followers]) if is_loop else 0 * bounds[0].clip(0)
    data = mujoco.MjData(model)
    data.eq_active[:] = np.isin(np.arange(model.neq), equalities)

    def compute_residuals(positions: Array, previous: Array) -> Array:
        data.qpos[addresses] = positions
        mujoco.mj_fwdPosition(model, data)
        return np.concatenate(
            [
                spring_weights * (positions - model.qpos_spring[addresses]),
                _CONTINUITY_WEIGHT * (positions - previous),
                _CONSTRAINT_WEIGHT * data.efc_pos[: data.ne],
            ]
        )

    start = model.qpos0[model.jnt_qposadr[driver]]
    low, high = ranges[driver] if 0 < np.ptp(ranges[driver]) < np.inf else (start - 1, start + 1)
    samples = np.linspace(low, high, _SAMPLE_COUNT)
    # Small steps from the reference pose keep a linkage in its assembly mode.
    lead_in = samples[samples <= start][::-1]
    path = [model.qpos0[addresses].clip(*bounds)]
    for position in (*lead_in, *samples):
        data.qpos[model.jnt_qposadr[driver]] = position
        result = least_squares(
            compute_residuals, path[-1], bounds=bounds, method="dogbox", args=(path[-1],)
        )
        path.append(result.x)
    positions = np.array(path[-_SAMPLE_COUNT:])
    ratios = (positions[-1] - positions[0]) / (high - low)
    offsets = positions[0] - ratios * low
    deviation = np.abs(np.outer(samples, ratios) + offsets - positions).max()
    rank = np.linalg.matrix_rank(result.jac[2 * len(followers) :] / _CONSTRAINT_WEIGHT, 1e-5)
    is_determined = rank == len(followers)
    if not is_determined and len(set().union(*(actuation.actuators[x] for x in joints))) > 1:
        return dict.fromkeys(joints, Coupling(is_nonlinear=True))
    is_nonlinear = bool(deviation > _LINEARITY_TOLERANCE or not is_determined)
    return {driver: Coupling(is_nonlinear=is_nonlinear)} | {
        joint: Coupling(driver, round(ratio, 7), round(offset, 7), is_nonlinear)
        for joint, ratio, offset in zip(followers, ratios.tolist(), offsets.tolist(), strict=True)
    }
