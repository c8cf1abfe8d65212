"""The arm's joints and tool follow from a URDF's structure and tool frames."""

import pytest
from robot_loading import load_urdf
from urdf_builders import LIMIT_TEMPLATE, make_arm_urdf, make_joint, make_link

ARM_JOINTS = ["pan", "shoulder", "elbow", "wrist"]
JOINT_LIMIT = LIMIT_TEMPLATE.format(effort=50)


def make_frame(name, parent, xyz):
    return make_link(name) + make_joint(f"to_{name}", parent, name, xyz, kind="fixed")


def make_limb(name, child, parent, xyz, *, length=0.06, axis="0 1 0", mimic=None, multiplier=1):
    tag = f'<mimic joint="{mimic}" multiplier="{multiplier}"/>' if mimic else ""
    return make_link(child, length, 0.05) + make_joint(
        name, parent, child, xyz, axis, extra_xml=JOINT_LIMIT + tag
    )


def make_finger_pair(length=0.06):
    return make_limb("drive", "a", "hand", "0.03 0 0.15", length=length) + make_limb(
        "right_finger_joint",
        "b",
        "hand",
        "-0.03 0 0.15",
        length=length,
        mimic="drive",
        multiplier=-1,
    )


TCP = make_frame("tcp", "hand", "0 0 0.2")
GRIPPERS = {
    "mirrored fingers": (make_finger_pair() + TCP, "tcp"),
    "no tool frame": (make_finger_pair(), "hand"),
    "long fingers": (make_finger_pair(0.6), "hand"),
    "fingertip frames": (
        make_finger_pair()
        + make_frame("a_tip", "a", "0 0 0.06")
        + make_frame("b_tip", "b", "0 0 0.06"),
        "hand",
    ),
    "single jaw": (make_limb("j5", "a", "hand", "0.03 0 0.15") + TCP, "tcp"),
    "jaw beside a fixed jaw": (make_limb("j5", "a", "hand", "0.03 0 0.09"), "hand"),
    "jaw beside an unnamed frame": (
        make_limb("j5", "a", "hand", "0.03 0 0.15") + make_frame("point", "hand", "0 0 0.2"),
        "point",
    ),
    "jaw named gripper": (make_limb("j5", "gripper_link", "hand", "0.03 0 0.15"), "hand"),
    "drive in series": (
        make_limb("motor", "gear", "hand", "0 0 0.15", length=0.02, axis="0 0 1")
        + make_limb("j6", "a", "gear", "0.03 0 0.02", mimic="motor")
        + make_limb("j7", "b", "gear", "-0.03 0 0.02", mimic="motor", multiplier=-1),
        "hand",
    ),
    "independent fingers": (
        make_limb("j5", "a", "hand", "0.03 0 0.15") + make_limb("j6", "b", "hand", "-0.03 0 0.15"),
        "hand",
    ),
}


@pytest.mark.parametrize("gripper", GRIPPERS)
def test_gripper_joints_are_not_arm_joints(gripper, tmp_path):
    parts, expected_tool = GRIPPERS[gripper]
    robot = load_urdf(tmp_path, make_arm_urdf(extra=[parts]))
    assert robot.joints == ARM_JOINTS
    assert robot.tool == expected_tool


@pytest.mark.parametrize("frame", ["", make_frame("tcp", "head", "0 0 0.06")])
@pytest.mark.parametrize("axis", ["0 0 1", "1 0 0"])
def test_wrist_joint_named_like_a_gripper_is_an_arm_joint(axis, frame, tmp_path):
    wrist = make_limb("gripper_turn", "head", "hand", "0 0 0.15", axis=axis)
    assert load_urdf(tmp_path, make_arm_urdf(extra=[wrist, frame])).joints == [
        *ARM_JOINTS,
        "gripper_turn",
    ]


@pytest.mark.parametrize("link", ["claw_base", "gripper_link"])
def test_wrist_roll_into_a_link_named_like_a_gripper_is_an_arm_joint(link, tmp_path):
    roll = make_limb("roll", link, "hand", "0 0 0.15", axis="0 0 1")
    assert load_urdf(tmp_path, make_arm_urdf(extra=[roll])).joints == [*ARM_JOINTS, "roll"]


@pytest.mark.parametrize(
    ("parent", "xyz", "expected"),
    [("hand", "0.2 0 0", "tool0"), ("hand", "0 0 0.2", "tool_b"), ("tool0", "0.2 0 0", "tool_b")],
)
def test_outer_frame_must_descend_or_be_axial(parent, xyz, expected, tmp_path):
    parts = [make_frame("tool0", "hand", "0 0 0.15"), make_frame("tool_b", parent, xyz)]
    assert load_urdf(tmp_path, make_arm_urdf(extra=parts)).tool == expected


def test_chain_passes_a_camera_joint_to_reach_the_tool_frame(tmp_path):
    parts = [
        make_limb("roll", "head", "hand", "0 0 0.15", axis="0 0 1"),
        make_limb("tilt", "camera", "hand", "0.05 0 0.1"),
        make_frame("tool0", "head", "0 0 0.06"),
    ]
    assert load_urdf(tmp_path, make_arm_urdf(extra=parts)).joints == [*ARM_JOINTS, "roll"]


@pytest.mark.parametrize(
    ("inner", "outer"),
    [("end_effector", "tool_point"), ("tcp", "tool_tip"), ("flange", "tcp"), ("tool0", "nozzle")],
)
def test_tool_is_the_outer_frame(inner, outer, tmp_path):
    parts = [
        make_frame(inner, "hand", "0 0 0.15"),
        make_frame(outer, inner, "0 0 0.1"),
        make_frame("tool_camera", inner, "0 0 0.2"),
    ]
    robot = load_urdf(tmp_path, make_arm_urdf(extra=parts))
    assert robot.tool == outer
    assert robot.chain.tool_pose[2, 3] == pytest.approx(1.3)
