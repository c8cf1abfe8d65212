"""Loading valid and invalid URDF and xacro files."""

import re

import numpy as np
import pytest
import trimesh
from urdf_builders import (
    ARM_URDFS,
    GRIPPER_ELEMENTS,
    LIMIT_TEMPLATE,
    get_shared_urdf,
    make_arm_urdf,
    make_joint,
    make_link,
    make_urdf,
)

from simyard.services import InputError, evaluate
from simyard.sims.arm.library import load_robot


@pytest.fixture
def write_robot_file(tmp_path):
    def write_content(content, name="arm.urdf"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write_content


def load_file(path, tool=None, **xacro_args):
    return load_robot(path, tool, xacro_args)


def evaluate_success_rate(path, agent="ik", **settings):
    settings = {"task": {"robot": path, **settings}}
    result = evaluate("arm-reach", agent, episodes=16, settings=settings)
    return result["metrics"]["success"]["mean"]


@pytest.mark.parametrize("controller", ["servo", "computed-torque"])
@pytest.mark.parametrize("kind", ARM_URDFS)
def test_ik_solves_each_kind_of_arm(kind, controller, write_robot_file):
    assert evaluate_success_rate(write_robot_file(ARM_URDFS[kind]), controller=controller) > 0.9


@pytest.mark.parametrize(
    ("name", "joint_count", "tool"),
    [
        ("ur5_robot.urdf", 6, "ee_link"),
        ("kinova.urdf", 6, "j2s6s200_end_effector"),
        ("panda.urdf", 7, "panda_hand_tcp"),
    ],
)
def test_published_urdf_loads_without_meshes(name, joint_count, tool):
    loaded = load_file(get_shared_urdf(name))
    assert len(loaded.joints) == joint_count
    assert loaded.tool == tool
    assert evaluate_success_rate(get_shared_urdf(name)) > 0.9


def test_gripper_mass_is_lumped_into_last_body(write_robot_file):
    loaded = load_file(write_robot_file(ARM_URDFS["gripper"]))
    assert loaded.joints == ["pan", "shoulder", "elbow", "wrist"]
    assert loaded.tool == "tcp"
    assert loaded.bodies.masses[-1] == pytest.approx(8 * 0.15 + 0.02 + 0.02 + 0.05)
    np.testing.assert_allclose(loaded.chain.tool_pose[:, 3], [0, 0, 1.23])


def test_default_and_explicit_tool(write_robot_file):
    path = write_robot_file(make_arm_urdf())
    assert load_file(path).chain.tool_pose[2, 3] == pytest.approx(1.2)
    loaded = load_file(path, "fore")
    assert loaded.joints[-1] == "elbow"
    assert loaded.chain.tool_pose[2, 3] == pytest.approx(0.7)


@pytest.mark.parametrize(("kind", "reach"), [("desk", 0.297), ("industrial", 1.98)])
def test_goal_box_scales_with_reach(kind, reach, write_robot_file):
    loaded = load_file(write_robot_file(ARM_URDFS[kind]))
    assert loaded.reach == pytest.approx(reach, rel=0.02)
    assert (loaded.workspace.goal_high - loaded.workspace.goal_low > 0.6 * reach).all()


@pytest.mark.parametrize(
    ("kind", "expected_note"),
    [
        ("no inertials", "mass of turret, upper, fore and 1 more is missing"),
        ("no efforts", "Assumed effort limits, where none is given: pan"),
        ("absent mesh", "package://gone/upper.stl of link 'upper' was not found"),
        ("mimic", "wrist follows elbow"),
    ],
)
def test_assumptions_are_reported(kind, expected_note, write_robot_file):
    assert expected_note in " ".join(load_file(write_robot_file(ARM_URDFS[kind])).notes)


def test_panda_placeholder_inertias_are_replaced():
    assert load_file("panda").bodies.principal_moments.max() < 0.06


def test_obstacles_require_meshes_or_stand_ins(write_robot_file):
    path = write_robot_file(ARM_URDFS["absent mesh"])
    with pytest.raises(InputError, match=r"upper\.stl of link 'upper'.*task\.stand_ins"):
        evaluate_success_rate(path, obstacles=1)
    assert evaluate_success_rate(path, "rrt", obstacles=1, stand_ins=True) > 0.8


@pytest.mark.parametrize(
    ("name", "mesh_path", "file_type"),
    [
        ("package://parts/meshes/a.stl", "src/parts/meshes/a.stl", "stl"),
        ("package://mine/meshes/a.STL", "src/mine-main/meshes/a.STL", "stl_ascii"),
        ("../meshes/a b.obj", "src/mine-main/meshes/a b.obj", "obj"),
        ("meshes\\a.dae", "src/mine-main/urdf/meshes/a.dae", "dae"),
    ],
)
def test_mesh_paths_and_formats(name, mesh_path, file_type, write_robot_file):
    write_robot_file(trimesh.creation.box((0.05, 0.05, 0.4)).export(file_type=file_type), mesh_path)
    loaded = load_file(write_robot_file(make_arm_urdf(mesh=name), "src/mine-main/urdf/arm.urdf"))
    assert not loaded.missing_shapes
    np.testing.assert_allclose(
        np.sort(loaded.shapes.points, axis=0),
        np.sort(load_file(write_robot_file(make_arm_urdf())).shapes.points, axis=0),
        atol=1e-6,
    )


def test_xacro_expansion_matches_plain_urdf(write_robot_file):
    header = '<robot name="made" xmlns:xacro="http://www.ros.org/wiki/xacro">'
    body = re.sub(r"(?s).*<robot[^>]*>|</robot>", "", make_arm_urdf()).replace(
        'upper="2.2"', 'upper="${2 * half}"'
    )
    write_robot_file(
        f'{header}<xacro:macro name="arm" params="half">{body}</xacro:macro></robot>',
        "parts/a.xacro",
    )
    include = '<xacro:include filename="$(find parts)/a.xacro"/>'
    path = write_robot_file(
        f'{header}{include}<xacro:arm half="$(arg half)"/></robot>', "mine/arm.urdf.xacro"
    )
    assert load_file(path, half=1.1).digest == load_file(write_robot_file(make_arm_urdf())).digest
    with pytest.raises(InputError, match=r"half.*task\.xacro_args"):
        load_file(path)
    with pytest.raises(InputError, match=r"Unknown xacro argument 'hlaf'.*half"):
        load_file(path, half=1.1, hlaf=2)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: (
            "\n\n" + text.replace("0 0 1", " 0\t0  1 ").replace("<link", "<!-- é --><link")
        ).encode(),
        lambda text: text.replace("<robot", '<robot xmlns="http://www.ros.org"').encode(),
    ],
)
def test_encoding_and_whitespace_are_ignored(encode, write_robot_file):
    np.testing.assert_equal(
        load_file(write_robot_file(encode(make_arm_urdf()))).serialize().arrays,
        load_file(write_robot_file(make_arm_urdf())).serialize().arrays,
    )


def make_biped_urdf():
    parts = [make_link("body", 0.3, 5)]
    for side in ("left", "right"):
        parts += [make_link(f"{side}_thigh", 0.4, 1), make_link(f"{side}_shin", 0.4, 1)]
        parts.append(
            make_joint(
                f"{side}_hip", "body", f"{side}_thigh", extra_xml=LIMIT_TEMPLATE.format(effort=50)
            )
        )
        knee = f"{side}_knee", f"{side}_thigh", f"{side}_shin", "0 0 0.4"
        parts.append(make_joint(*knee, extra_xml=LIMIT_TEMPLATE.format(effort=50)))
    return make_urdf(*parts)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_arm_urdf()[:-40], "not valid XML.*line"),
        ("<sdf/>", "root element is <sdf>"),
        (make_urdf(make_link("box", 1, 1)), "not an arm: no joint moves link 'box'"),
        (make_biped_urdf(), "'left_shin', 'right_shin'.*task.tool"),
        (
            make_arm_urdf().replace('<child link="fore"', '<child link="for"'),
            "joint 'elbow' has the child link 'for'",
        ),
        (make_arm_urdf(extra=[make_link("spare")]), "no joint connects the links 'base', 'spare'"),
        (make_arm_urdf(extra=[make_link("upper")]), "two links are named 'upper'"),
        (
            make_arm_urdf(extra=[make_joint("rod", "base", "hand")]),
            "link 'hand' is the child of both",
        ),
        (
            make_arm_urdf(extra=[make_joint("rod", "hand", "base")]),
            "joint 'pan' is in a closed loop",
        ),
        (
            make_arm_urdf().replace("0 0 0.4", "0 0 0,4"),
            "joint 'elbow' has <origin xyz=\"0 0 0,4\">",
        ),
        (make_arm_urdf().replace("0 0 0.4", "0 0 nan"), "joint 'elbow' has <origin"),
        (
            make_arm_urdf().replace('mass value="3.2"', 'mass value="-3.2"'),
            "link 'upper' has a negative mass",
        ),
        (make_arm_urdf().replace('"0 0 1"', '"0 0 0"'), "joint 'pan' has an axis of length 0"),
        (
            make_arm_urdf().replace('lower="-2.2"', 'lower="3"', 1),
            "joint 'pan' has a lower limit of 3",
        ),
        (
            make_arm_urdf().replace('"elbow" type="revolute"', '"elbow" type="hinge"'),
            "joint 'elbow' has type 'hinge'",
        ),
        (
            make_arm_urdf().replace('"elbow" type="revolute"', '"elbow" type="floating"'),
            "joint 'elbow' is floating",
        ),
        (
            ARM_URDFS["mimic"].replace('joint="elbow"', 'joint="knee"'),
            "joint 'wrist' mimics 'knee'",
        ),
        (
            make_arm_urdf().replace('effort="200.0"', 'effort="1"'),
            "joint 'shoulder' cannot hold the arm up",
        ),
        (make_arm_urdf(1000), "link 'hand' is 1050 m along the arm"),
        (make_arm_urdf(extra=GRIPPER_ELEMENTS * 200), "more links or joints than the limit"),
    ],
    ids=lambda value: value[:30] if len(value) < 80 else "",
)
def test_invalid_urdf_error_names_element(text, message, write_robot_file):
    with pytest.raises(InputError, match=f"arm.urdf: .*{message}"):
        load_file(write_robot_file(text))


def test_tool_setting_selects_limb(write_robot_file):
    toe = make_link("toe") + make_joint("t", "left_shin", "toe", "0 0 0.4", kind="fixed")
    path = write_robot_file(make_biped_urdf().replace("</robot>", f"{toe}</robot>"))
    assert load_file(path, "toe").joints == ["left_hip", "left_knee"]
    with pytest.raises(InputError, match="Did you mean 'left_shin'"):
        load_file(write_robot_file(make_biped_urdf()), "left_shine")
