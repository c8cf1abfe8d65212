"""Grippers derived from robot files, against their dimensions and MuJoCo's own simulation."""

import dataclasses

import mujoco
import numpy as np
import pytest
import trimesh
from mjcf_builders import DEFAULTS, get_shared_mjcf, load_mjcf, make_arm_mjcf, make_sliding_fingers
from robot_loading import load_urdf, write_file
from scipy.spatial import Delaunay
from urdf_builders import FINGER_LIMIT, make_arm_urdf, make_joint, make_link, make_urdf

from simyard.sims.arm.library import load_robot
from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import save_arrays

TENDON_DRIVE = """
<tendon><fixed name="grip"><joint joint="left" coef="0.5"/><joint joint="right" coef="0.5"/></fixed>
</tendon><actuator><position tendon="grip" kp="100" forcerange="-60 60"/></actuator>"""
EQUALITY_DRIVE = """
<equality><joint joint1="left" joint2="right"/></equality>
<actuator><motor joint="left" gear="30" ctrlrange="-2 2"/></actuator>"""


def get_grasp_in_tool(robot, width):
    """Return the grasp frame [3, 4] in the tool's frame."""
    tool_pose = np.vstack([robot.chain.tool_pose, [0, 0, 0, 1]])
    return np.linalg.inv(tool_pose)[:3] @ np.vstack(
        [robot.gripper.get_grasp_pose(width), [0, 0, 0, 1]]
    )


def test_panda_has_its_published_dimensions():
    robot = load_robot("panda", None, {})
    assert robot.gripper.max_width == pytest.approx(0.08, abs=1e-3)
    np.testing.assert_allclose(robot.gripper.joints.travels, 0.04, atol=2e-4)
    # The tool frame is 105 mm from the flange, and Franka's tool center point is 103.4 mm from it.
    np.testing.assert_allclose(get_grasp_in_tool(robot, 0.04)[:, 3], [0, 0, -0.0016], atol=2e-3)
    total_mass = robot.gripper.arm_bodies.masses.sum() + robot.gripper.finger_bodies.masses.sum()
    assert total_mass == pytest.approx(robot.bodies.masses.sum())


def test_xarm6_has_a_gripper_that_its_arm_omits():
    robot = load_robot("xarm6", None, {})
    assert robot.gripper.max_width == pytest.approx(0.086, abs=4e-3)
    added_masses = robot.gripper.lumped_bodies.masses - robot.bodies.masses
    np.testing.assert_allclose(added_masses, [0, 0, 0, 0, 0, 0.7514], atol=1e-3)
    grasp = get_grasp_in_tool(robot, 0.04)
    np.testing.assert_allclose(grasp[:2, 2:], 0, atol=1e-3)


@pytest.mark.parametrize("drive", [TENDON_DRIVE, EQUALITY_DRIVE], ids=["tendon", "equality"])
def test_sliding_fingers(tmp_path, drive):
    robot = load_mjcf(tmp_path, make_arm_mjcf(make_sliding_fingers(), extra=drive))
    gripper = robot.gripper
    assert robot.joints[-1] == "roll"
    assert gripper.joint_names == ["left", "right"]
    np.testing.assert_allclose(gripper.joints.closed_positions, 0.03, atol=1e-6)
    np.testing.assert_allclose(gripper.joints.travels, -0.03, atol=1e-6)
    assert gripper.get_opening(0.015) == pytest.approx(0.25, abs=1e-4)
    assert gripper.max_force == pytest.approx(30, abs=0.01)  # 60 N, shared by two fingers
    grasp = get_grasp_in_tool(robot, 0.03)
    np.testing.assert_allclose(np.abs(grasp[:, 1:3]), [[1, 0], [0, 0], [0, 1]], atol=1e-6)
    assert grasp[2, 3] + gripper.grasps.tip_depths[4] == pytest.approx(0.06, abs=1e-6)
    assert gripper.grasps.palm_depths[4] == pytest.approx(grasp[2, 3], abs=1e-6)
    assert [piece.side for piece in gripper.pieces] == [0, 1, -1]


def test_hooked_fingers_keep_their_hollow(tmp_path):
    stem = trimesh.creation.box(bounds=[[-0.01, 0.02, 0], [0.01, 0.03, 0.08]])
    tip = trimesh.creation.box(bounds=[[-0.01, 0, 0.06], [0.01, 0.02, 0.08]])
    (stem + tip).export(tmp_path / "hook.stl")
    elements = []
    for name, yaw in (("a", 0), ("b", np.pi)):
        joint = make_joint(name, "hand", name, "0 0 0.15", kind="prismatic", extra_xml=FINGER_LIMIT)
        elements += [
            make_link(name, 1e-9, 0.02, "hook.stl"),
            joint.replace("<origin", f'<origin rpy="0 0 {yaw}"'),
        ]
    gripper = load_urdf(tmp_path, make_arm_urdf(extra=elements)).gripper
    assert gripper.max_width == pytest.approx(0.08, abs=1e-6)

    def is_solid(y, z):
        point = [0.001, y, 1.2 + z]
        return any(
            Delaunay(x.points, qhull_options="QJ").find_simplex(point) >= 0 for x in gripper.pieces
        )

    assert is_solid(0.025, 0.03)
    assert is_solid(0.005, 0.07)
    assert not is_solid(0.015, 0.05)


def measure_gap(model, data, first, second):
    return mujoco.mj_geomDistance(model, data, model.geom(first).id, model.geom(second).id, 1, None)


def test_single_jaw_matches_mujoco():
    path = get_shared_mjcf("trs_so_arm100/so_arm100.xml")
    gripper = load_robot(path, None, {}).gripper
    model = mujoco.MjModel.from_xml_path(path)
    data = mujoco.MjData(model)
    for width in (0.02, 0.04):
        travel = gripper.joints.travels * gripper.get_opening(width)
        data.joint("Jaw").qpos = gripper.joints.closed_positions + travel
        mujoco.mj_kinematics(model, data)
        gap = measure_gap(model, data, "fixed_jaw_pad_1", "moving_jaw_pad_1")
        assert gap == pytest.approx(width, abs=3e-3)
        pose = gripper.get_grasp_pose(width)
        offset = (pose[:, 3] - data.geom("fixed_jaw_pad_1").xpos) @ pose[:, 1]
        assert offset == pytest.approx(width / 2 + 0.001, abs=1e-3)  # The pad is 2 mm thick.


def test_mounted_linkage_matches_mujoco(tmp_path):
    path = get_shared_mjcf("robotiq_2f85/2f85.xml")
    gripper = load_mjcf(tmp_path, make_arm_mjcf(), gripper=path).gripper
    assert gripper.max_width == pytest.approx(0.085, abs=1e-3)
    model = mujoco.MjModel.from_xml_path(path)
    data = mujoco.MjData(model)
    data.ctrl = 128
    mujoco.mj_step(model, data, 500)
    opening = gripper.get_opening(measure_gap(model, data, "left_pad1", "right_pad1"))
    expected = [data.joint(name.removeprefix("gripper/")).qpos[0] for name in gripper.joint_names]
    positions = gripper.joints.closed_positions + opening * gripper.joints.travels
    np.testing.assert_allclose(positions, expected, atol=0.02)


@pytest.fixture(scope="module")
def gripper_path(tmp_path_factory):
    """A gripper whose fingers point along x, on a carriage in a scene."""
    text = f"""<mujoco>{DEFAULTS}<worldbody><geom type="box" size="1 1 0.1"/>
      <body name="palm" euler="0 90 0">
        <joint name="lift" type="slide" range="0 1"/><joint name="tilt"/>
        <geom type="box" size="0.02 0.04 0.01" pos="0 0 0.01"/>{make_sliding_fingers(0.02)}
      </body></worldbody>{EQUALITY_DRIVE}</mujoco>"""
    return str(write_file(tmp_path_factory.mktemp("gripper") / "gripper.xml", text))


def test_mounted_gripper_is_stored_with_the_robot(tmp_path, gripper_path):
    robot = load_mjcf(tmp_path, make_arm_mjcf(), gripper=gripper_path)
    assert robot.joints == ["pan", "shoulder", "elbow", "roll"]
    assert robot.digest != load_mjcf(tmp_path, make_arm_mjcf()).digest
    tip = get_grasp_in_tool(robot, 0.03) @ [0, 0, robot.gripper.grasps.tip_depths[4], 1]
    np.testing.assert_allclose(tip, [0, 0, 0.08], atol=1e-6)
    stored_path = tmp_path / "robot.safetensors"
    save_arrays(stored_path, *robot.serialize())
    stored = load_robot(str(stored_path), None, {}, gripper_path)
    np.testing.assert_equal(dataclasses.asdict(stored.gripper), dataclasses.asdict(robot.gripper))
    with pytest.raises(InputError, match="give the file itself again"):
        load_robot(str(stored_path), None, {}, "other.xml")


def test_urdf_gripper_mounts_on_the_end_of_a_link(tmp_path):
    fingers = [
        make_joint(
            name, "palm", name, f"0 {0.0025 * sign} 0.03", f"0 {sign} 0", "prismatic", FINGER_LIMIT
        )
        for name, sign in (("a", 1), ("b", -1))
    ]
    links = [make_link("palm", 0.03, 0.2), make_link("a", 0.04, 0.02), make_link("b", 0.04, 0.02)]
    path = write_file(tmp_path / "gripper.urdf", make_urdf(*links, *fingers))
    arm_path = write_file(tmp_path / "arm.urdf", make_arm_urdf())
    gripper = load_robot(str(arm_path), None, {}, str(path)).gripper
    tip = gripper.get_grasp_pose(0.04) @ [0, 0, gripper.grasps.tip_depths[4], 1]
    np.testing.assert_allclose(tip, [0, 0, 1.2 + 0.07], atol=1e-6)
    assert gripper.max_force == pytest.approx(20)


def test_mounting_errors(tmp_path, gripper_path):
    with pytest.raises(InputError, match="already has a gripper, with the joint 'left'"):
        load_mjcf(tmp_path, make_arm_mjcf(make_sliding_fingers()), gripper=gripper_path)
    with pytest.raises(InputError, match=r"task\.gripper=absent\.xml is invalid: Cannot read"):
        load_mjcf(tmp_path, make_arm_mjcf(), gripper="absent.xml")


@pytest.mark.parametrize(
    ("hand", "reason"),
    [
        ("", "no moving fingers beyond joint 'roll'"),
        (make_sliding_fingers().replace("0 0.03", "0 0.0004"), "closes no finger"),
        (make_sliding_fingers().replace('range="0 0.03"', 'limited="false"'), "has no range"),
    ],
    ids=["none", "immobile", "unlimited"],
)
def test_unusable_gripper_has_a_reason(tmp_path, hand, reason):
    robot = load_mjcf(tmp_path, make_arm_mjcf(hand))
    assert robot.gripper is None
    assert reason in robot.gripper_error
