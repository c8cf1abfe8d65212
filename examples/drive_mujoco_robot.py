"""Drive a position-controlled MJCF robot with an exported policy, without simyard.

simyard train arm-reach --set task.robot=scene.xml --out runs/arm
simyard export runs/arm --sensors --out arm.onnx
python drive_mujoco_robot.py arm.onnx scene.xml
"""

import argparse
import json
import os
from pathlib import Path

import mujoco
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reports to Microsoft by default.
import onnxruntime


def load_model(path):
    """Load an MJCF file, without its textures and visual geoms, whose files may be missing."""
    spec = mujoco.MjSpec.from_file(str(path))
    for geom in spec.geoms:
        is_massless = geom.parent.explicitinertial or not geom.density
        if is_massless and not (geom.contype or geom.conaffinity):
            spec.delete(geom)
    used_meshes = {geom.meshname for geom in spec.geoms}
    for mesh in spec.meshes:
        if (mesh.name or Path(mesh.file).stem) not in used_meshes:
            spec.delete(mesh)
    for material in spec.materials:
        material.textures = [""] * len(material.textures)
    for texture in spec.textures:
        spec.delete(texture)
    return spec.compile()


class Robot:
    """The joints that the policy controls, and the file's position actuators for them."""

    def __init__(self, model, metadata):
        self.model = model
        self.data = mujoco.MjData(model)
        joint_ids = [model.joint(name).id for name in metadata["joint_names"]]
        self.positions = model.jnt_qposadr[joint_ids]
        self.dofs = model.jnt_dofadr[joint_ids]
        is_joint_actuator = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
        actuated_joints = np.where(is_joint_actuator, model.actuator_trnid[:, 0], -1).tolist()
        self.actuators = [actuated_joints.index(joint_id) for joint_id in joint_ids]
        self.kp = model.actuator_gainprm[self.actuators, 0]
        is_position_actuator = model.actuator_biasprm[self.actuators, 1] == -self.kp
        if not (is_position_actuator & (model.actuator_gear[self.actuators, 0] == 1)).all():
            raise SystemExit("This example needs position actuators, with a gear of 1.")
        self.kv = model.dof_damping[self.dofs] - model.actuator_biasprm[self.actuators, 2]
        self.reset_state(0)
        self.tool_body = self.data.body(model.jnt_bodyid[joint_ids[-1]])
        tool_at_zero = np.array(metadata["tool"]["pose_at_zero"])[:, 3]
        self.tool_offset = (tool_at_zero - self.tool_body.xpos) @ self.tool_body.xmat.reshape(3, 3)

    def reset_state(self, positions):
        mujoco.mj_resetData(self.model, self.data)
        # Some fingers' ranges exclude 0, where they would overlap.
        is_limited = self.model.jnt_limited & (self.model.jnt_type != mujoco.mjtJoint.mjJNT_BALL)
        limited = self.model.jnt_qposadr[is_limited]
        self.data.qpos[limited] = self.data.qpos[limited].clip(*self.model.jnt_range[is_limited].T)
        self.data.qpos[self.positions] = self.data.ctrl[self.actuators] = positions
        mujoco.mj_forward(self.model, self.data)

    def get_tool_position(self):
        return self.tool_body.xpos + self.tool_body.xmat.reshape(3, 3) @ self.tool_offset

    def track_targets(self, positions, velocities, seconds):
        """Ramp the actuators' setpoints to `positions`, with feedforward against lag and sag."""
        step_count = round(seconds / self.model.opt.timestep)
        for remaining_seconds in np.linspace(seconds, 0, step_count, endpoint=False):
            feedforward = (self.kv * velocities + self.data.qfrc_bias[self.dofs]) / self.kp
            self.data.ctrl[self.actuators] = (
                positions - velocities * remaining_seconds + feedforward
            )
            mujoco.mj_step(self.model, self.data)


def sample_pose(robot, rng, joint_range, tool_range=None):
    """Reset `robot` to a random collision-free pose with its tool in `tool_range`."""
    low, high = (tool_range["low"], tool_range["high"]) if tool_range else (-np.inf, np.inf)
    for _ in range(100_000):
        robot.reset_state(rng.uniform(joint_range["low"], joint_range["high"]))
        tool = robot.get_tool_position()
        if (robot.data.contact.dist > -1e-3).all() and np.allclose(tool, tool.clip(low, high)):
            return tool
    raise SystemExit("No collision-free pose was found. Was the policy trained on this robot?")


def run_episode(session, metadata, robot, rng):
    """Return whether the tool ends at rest at the goal."""
    criterion = metadata["success"]
    period = metadata["control_period_seconds"]
    goal = sample_pose(robot, rng, metadata["start_range"], metadata["goal_range"])
    sample_pose(robot, rng, metadata["start_range"])
    for _ in range(round(criterion["seconds"] / period)):
        previous_tool = robot.get_tool_position()
        sensors = {
            "joint_positions": robot.data.qpos[robot.positions],
            "joint_velocities": robot.data.qvel[robot.dofs],
            "goal": goal,
        }
        targets = session.run(None, {name: np.float32([row]) for name, row in sensors.items()})
        robot.track_targets(targets[0][0], targets[1][0], period)
    tool = robot.get_tool_position()
    is_still = np.linalg.norm(tool - previous_tool) / period < criterion["still_speed"]
    return is_still and np.linalg.norm(tool - goal) < criterion["tolerance"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", help="the file from `simyard export --sensors`")
    parser.add_argument("robot", help="the MJCF file")
    parser.add_argument("--episodes", type=int, default=100)
    arguments = parser.parse_args()
    session = onnxruntime.InferenceSession(arguments.policy)
    entries = session.get_modelmeta().custom_metadata_map
    metadata = {key: json.loads(text) for key, text in entries.items()}
    if metadata["success"]["angle_tolerance"]:
        parser.error("this example samples no orientation goals")
    robot = Robot(load_model(arguments.robot), metadata)
    rng = np.random.default_rng(0)
    successes = [run_episode(session, metadata, robot, rng) for _ in range(arguments.episodes)]
    print(f"success: {np.mean(successes):.3f}")
