"""Robots read from MJCF, against MuJoCo's own kinematics and dynamics for the same file."""

import dataclasses

import mujoco
import numpy as np
import pytest
import trimesh
from mjcf_builders import WEDGE_VERTICES, get_shared_mjcf, load_mjcf, make_arm_mjcf
from robot_loading import write_file

from simyard.sims.arm.kinematics import compute_tool_kinematics
from simyard.sims.arm.library import load_robot
from simyard.sims.arm.robot import Robot
from simyard.sims.arm.simulation.dynamics import compute_dynamics
from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import save_arrays


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return load_mjcf(tmp_path_factory.mktemp("arm"), make_arm_mjcf())


def assert_matches_mujoco(robot, model, site):
    data = mujoco.MjData(model)
    addresses = [model.joint(name).qposadr[0] for name in robot.joints]
    dofs = [model.joint(name).dofadr[0] for name in robot.joints]
    rng = np.random.default_rng(0)
    angles = rng.uniform(robot.workspace.low, robot.workspace.high, (4, len(dofs)))
    speeds = rng.normal(size=angles.shape)
    poses = compute_tool_kinematics(robot.chain, angles)[0]
    mass_matrices, biases = compute_dynamics(robot.chain, robot.bodies, angles, speeds)
    expected_matrix = np.zeros((model.nv, model.nv))
    for index in range(len(angles)):
        data.qpos[addresses] = angles[index]
        data.qvel[dofs] = speeds[index]
        mujoco.mj_forward(model, data)
        mujoco.mj_fullM(model, data, expected_matrix)
        np.testing.assert_allclose(
            mass_matrices[index] + np.diag(robot.drives.armature),
            expected_matrix[np.ix_(dofs, dofs)],
            atol=1e-6,
        )
        np.testing.assert_allclose(biases[index], data.qfrc_bias[dofs], atol=1e-6)
        if site:
            frame = data.site(site)
            expected_pose = np.column_stack([frame.xmat.reshape(3, 3), frame.xpos])
            np.testing.assert_allclose(poses[index], expected_pose, atol=1e-9)


def test_arm_matches_mujoco(arm):
    assert arm.joints == ["pan", "shoulder", "elbow", "roll"]
    assert arm.tool == "attachment_site"
    assert_matches_mujoco(arm, mujoco.MjModel.from_xml_string(make_arm_mjcf()), arm.tool)


@pytest.mark.parametrize(
    ("name", "joint_count", "site"),
    [("kinova_gen3/scene.xml", 7, "pinch_site"), ("trs_so_arm100/so_arm100.xml", 5, None)],
)
def test_published_arm_matches_mujoco(name, joint_count, site):
    path = get_shared_mjcf(name)
    robot = load_robot(path, None, {})
    assert len(robot.joints) == joint_count
    assert_matches_mujoco(robot, mujoco.MjModel.from_xml_path(path), site)


def test_published_scene_loads_without_visual_meshes():
    robot = load_robot(get_shared_mjcf("franka_emika_panda/mjx_single_cube.xml"), None, {})
    assert robot.joints == [f"joint{number}" for number in range(1, 8)]
    assert robot.tool == "gripper"
    assert robot.missing_shapes == []


def test_limits_come_from_joints_and_actuators(arm):
    np.testing.assert_allclose(arm.drives.max_effort[:3], [40 * 2, 2 * 60, 45])
    np.testing.assert_allclose(arm.chain.high, [*np.radians([120] * 3), np.inf])
    np.testing.assert_allclose(arm.drives.friction, [0, 0, 0, 0.2])
    np.testing.assert_allclose(arm.drives.damping, 0.5)
    assert any(note.startswith("Assumed speed limits") for note in arm.notes)
    assert any("effort limits, where none is given: roll" in note for note in arm.notes)


def test_site_selects_the_tool(tmp_path):
    robot = load_mjcf(tmp_path, make_arm_mjcf(), tool="marker")
    assert robot.joints == ["pan", "shoulder", "elbow"]
    assert_matches_mujoco(robot, mujoco.MjModel.from_xml_string(make_arm_mjcf()), "marker")


def test_scene_keeps_only_static_obstacles(tmp_path, arm):
    write_file(tmp_path / "parts" / "robot.xml", make_arm_mjcf())
    scene = """<mujoco><include file="parts/robot.xml"/>
      <asset>
        <texture name="wood" type="2d" file="absent.png"/><material name="wood" texture="wood"/>
      </asset>
      <worldbody>
        <geom type="plane" size="0 0 1" material="wood"/>
        <geom type="sphere" size="0.05" pos="-0.4 0 0.3"/>
        <body name="cube" pos="0.4 0 0"><freejoint/><geom type="box" size=".02 .02 .02"/></body>
        <body name="target" mocap="true"><geom type="sphere"/></body>
      </worldbody>
      <equality><weld body1="target" body2="hand"/></equality></mujoco>"""
    robot = load_mjcf(tmp_path, scene)
    assert robot.joints == arm.joints
    assert len(robot.shapes.paddings) == len(arm.shapes.paddings) + 1
    assert "The scene's free and mocap bodies are ignored: cube, target." in robot.notes
    write_file(tmp_path / "parts" / "robot.xml", make_arm_mjcf().replace("0.32", "0.33"))
    assert load_mjcf(tmp_path, scene).digest != robot.digest


def test_attached_model_loads_silently(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "parts" / "robot.xml", make_arm_mjcf(extra='<option impratio="10"/>'))
    scene = """<mujoco><asset><model name="arm" file="parts/robot.xml"/></asset>
      <worldbody><attach model="arm" body="base" prefix="a/"/></worldbody></mujoco>"""
    assert load_mjcf(tmp_path, scene).tool == "a/attachment_site"
    assert capfd.readouterr() == ("", "")
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()


def test_keyframe_selects_the_workspace_side(tmp_path):
    keys = '<keyframe><key name="rest"/><key name="Home" qpos="1.2 1 -1.2 0"/></keyframe>'
    robot = load_mjcf(tmp_path, make_arm_mjcf(extra=keys))
    assert robot.workspace.goal_low[1] > 0.2  # The base's y
    assert robot.workspace.home_position[0] == pytest.approx(1.2, abs=0.1)


@pytest.mark.parametrize(
    "constraint",
    [
        '<equality><joint joint1="elbow" joint2="shoulder" polycoef="0.1 -0.5 0 0 0"/></equality>',
        '<tendon><fixed name="belt"><joint joint="elbow" coef="2"/><joint joint="shoulder" '
        'coef="1"/></fixed></tendon><equality><tendon tendon1="belt" polycoef="0.2 0 0 0 0"/>'
        "</equality>",
    ],
    ids=["joint", "tendon"],
)
def test_equality_couples_joints(tmp_path, constraint):
    robot = load_mjcf(tmp_path, make_arm_mjcf(extra=constraint))
    assert robot.joints == ["pan", "shoulder", "roll"]
    assert robot.drives.armature[1] == pytest.approx(0.05 * (1 + 0.5**2))
    model = mujoco.MjModel.from_xml_string(make_arm_mjcf())
    data = mujoco.MjData(model)
    data.qpos = [0.3, 0.9, 0.1 - 0.5 * (0.9 - np.radians(30)), 0.2]
    mujoco.mj_kinematics(model, data)
    pose = compute_tool_kinematics(robot.chain, np.array([[0.3, 0.9, 0.2]]))[0][0]
    np.testing.assert_allclose(pose[:, 3], data.site(robot.tool).xpos, atol=1e-6)


def test_mesh_placement_matches_mujoco(tmp_path):
    vertices = np.reshape(WEDGE_VERTICES.split(), (4, 3)).astype(float)
    mesh = trimesh.convex.convex_hull(1000 * vertices)
    write_file(tmp_path / "meshes" / "wedge.stl", mesh.export(file_type="stl"))
    assets = """<compiler meshdir="meshes"/><asset><mesh file="wedge.stl" scale=".001 .001 .001"
      refpos="10 0 5" refquat="1 0 1 0"/></asset>"""
    geom = '<geom name="wedge" type="mesh" mesh="wedge" pos="0 0.1 0" euler="30 0 0"/>'
    robot = load_mjcf(tmp_path, make_arm_mjcf(hand=geom, extra=assets))
    model = mujoco.MjModel.from_xml_path(str(tmp_path / "arm.xml"))
    data = mujoco.MjData(model)
    data.qpos = 0
    mujoco.mj_kinematics(model, data)
    frame = data.geom("wedge")
    expected = np.sort(model.mesh_vert @ frame.xmat.reshape(3, 3).T + frame.xpos, axis=0)
    points = robot.shapes.points[robot.shapes.point_offsets[-2] :]
    np.testing.assert_allclose(np.sort(points, axis=0), expected, atol=1e-6)
    visual = robot.visuals[-1]
    rendered = trimesh.load_mesh(visual["mesh"]).apply_scale(visual["size"])
    rendered.apply_transform(visual["pose"])
    np.testing.assert_allclose(np.sort(rendered.vertices, axis=0), expected, atol=1e-6)


def test_missing_collision_mesh_is_reported(tmp_path):
    geom = '<geom type="mesh" mesh="absent"/>'
    robot = load_mjcf(
        tmp_path, make_arm_mjcf(geom, extra='<asset><mesh file="absent.stl"/></asset>')
    )
    assert robot.missing_shapes == ["the mesh absent.stl of link 'hand' was not found"]


@pytest.mark.parametrize(
    ("name", "encoding"), [("ARM.MJCF", "utf-8-sig"), ("arm.urdf", "utf-16"), ("arm", "utf-8")]
)
def test_format_is_detected_from_content(tmp_path, arm, name, encoding):
    text = f"<!-- Größe -- in m -->\n{make_arm_mjcf()}".replace("\n", "\r\n")
    path = write_file(tmp_path / name, text.encode(encoding))
    assert load_robot(str(path), None, {}).digest == arm.digest


def test_stored_copy_keeps_armature(tmp_path, arm):
    save_arrays(tmp_path / "robot.safetensors", *arm.serialize())
    np.testing.assert_equal(
        dataclasses.asdict(Robot.load(tmp_path / "robot.safetensors"))["drives"], arm.drives
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('name="roll"', 'name="roll" axis="1"', "not valid XML: duplicate attribute"),
        ('name="roll"', 'name="roll" type="screw"', "MuJoCo cannot load it: .*screw"),
        ("<default>", '<include file="absent.xml"/><default>', "absent.xml"),
        ('name="roll"', 'name="roll" type="ball"', "joint 'roll' is a ball joint"),
        ('<geom type="cylinder" size="0.06', '<freejoint/><geom size="0.06', "is floating"),
        (
            "</mujoco>",
            '<equality><joint joint1="elbow" joint2="pan" polycoef="0 1 1 0 0"/></equality>'
            "</mujoco>",
            "equality constraint couples joint 'pan'",
        ),
        (
            "</mujoco>",
            '<equality><connect body1="hand" anchor="0 0 0.1"/></equality></mujoco>',
            "equality constraint couples joint 'pan'",
        ),
    ],
    ids=["syntax", "keyword", "include", "ball", "floating", "polynomial", "loop"],
)
def test_invalid_file_is_rejected(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"arm.xml: .*{message}"):
        load_mjcf(tmp_path, make_arm_mjcf().replace(old, new))
