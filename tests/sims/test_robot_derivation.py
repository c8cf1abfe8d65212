"""The limits, inertias, masses, meshes and goals that are derived from a URDF."""

import re

import numpy as np
import pytest
import trimesh
from robot_loading import load_urdf, write_file
from urdf_builders import make_arm_urdf

from simyard.services import InputError, evaluate
from simyard.sims.arm.geometry.meshes import load_mesh_parts
from simyard.sims.arm.importer.files import find_mesh

MESH_URI = "package://parts/meshes/a.stl"


def add_soft_limits(attributes):
    child = '<child link="fore"/>'
    return make_arm_urdf().replace(
        child, f'{child}<safety_controller k_velocity="9" {attributes}/>'
    )


def replace_upper_inertia(attributes):
    return re.sub(
        r'(<mass value="3.2"/>)<inertia [^>]*>', rf"\1<inertia {attributes}/>", make_arm_urdf()
    )


def write_package(directory, name):
    write_file(directory / "package.xml", f"<package><name>{name}</name></package>")
    return write_file(directory / "meshes/a.stl", "")


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ('soft_lower_limit="-1" soft_upper_limit="1.9"', [-1, 1.9]),
        ('soft_lower_limit="-9" soft_upper_limit="1.9"', [-2.2, 1.9]),
        ('soft_lower_limit="-1"', [-1, 2.2]),
        ('soft_lower_limit="0" soft_upper_limit="0"', [-2.2, 2.2]),
        ("", [-2.2, 2.2]),
    ],
)
def test_soft_limits_narrow_the_range(attributes, expected, tmp_path):
    chain = load_urdf(tmp_path, add_soft_limits(attributes)).chain
    assert [chain.low[2], chain.high[2]] == expected


def test_soft_limits_outside_the_range_are_rejected(tmp_path):
    with pytest.raises(InputError, match="joint 'elbow' has <safety_controller>"):
        load_urdf(tmp_path, add_soft_limits('soft_lower_limit="3" soft_upper_limit="4"'))


@pytest.mark.parametrize(
    "attributes",
    [
        'ixx="0.01" iyy="0.01" izz="0.05"',
        'ixx="0.04" iyy="0.04" izz="0.01" ixy="0.03"',
        'ixx="43000" iyy="43000" izz="1300"',
        'ixx="1e-9" iyy="1e-9" izz="1e-9"',
    ],
    ids=["triangle inequality", "principal moments", "kg mm2", "too dense"],
)
def test_impossible_inertia_is_replaced(attributes, tmp_path):
    robot = load_urdf(tmp_path, replace_upper_inertia(attributes))
    transverse_moment = 3.2 * (0.4**2 + 0.05**2) / 12
    np.testing.assert_allclose(
        robot.bodies.principal_moments[1], [3.2 * 0.05**2 / 6, transverse_moment, transverse_moment]
    )
    assert "inertia of upper is impossible" in " ".join(robot.notes)


def test_rounded_inertia_of_a_plate_is_kept(tmp_path):
    robot = load_urdf(tmp_path, replace_upper_inertia('ixx="0.043" iyy="0.042" izz="0.0007"'))
    np.testing.assert_allclose(robot.bodies.principal_moments[1], [0.0007, 0.042, 0.043])


def test_estimated_masses_fit_the_effort_limits(tmp_path):
    limit = '<limit lower="-2.2" upper="2.2" effort="10" velocity="2"/>'
    robot = load_urdf(tmp_path, make_arm_urdf(2.2, limit=limit, has_mass=False))
    assert "estimated masses are scaled" in " ".join(robot.notes)
    settings = {"task": {"robot": str(tmp_path / "arm.urdf")}}
    result = evaluate("arm-reach", "ik", episodes=16, settings=settings)
    assert result["metrics"]["success"]["mean"] > 0.9


def test_specified_masses_are_not_scaled(tmp_path):
    text = re.sub(r'(<link name="fore">)<inertial>.*?</inertial>', r"\1", make_arm_urdf())
    text = text.replace('size="0.04375 0.04375 0.35"', 'size="0.3 0.3 0.35"')
    masses = load_urdf(tmp_path, text.replace('effort="200.0"', 'effort="40"')).bodies.masses
    np.testing.assert_allclose(masses[[0, 1, 3]], [1.6, 3.2, 1.2])
    assert masses[2] < 600 * 0.3 * 0.3 * 0.35 / 4


@pytest.mark.parametrize("limit", [3.14, 4, 5, 6.28])
@pytest.mark.parametrize("scale", [0.5, 1])
def test_symmetric_arm_has_goals_at_positive_x(scale, limit, tmp_path):
    text = make_arm_urdf(scale).replace(
        'lower="-2.2" upper="2.2"', f'lower="-{limit}" upper="{limit}"'
    )
    workspace = load_urdf(tmp_path, text).workspace
    assert workspace.goal_low[0] > 0
    assert workspace.goal_low[1] == pytest.approx(-workspace.goal_high[1])


def test_arm_that_faces_sideways_has_goals_on_that_side(tmp_path):
    text = make_arm_urdf().replace('lower="-2.2" upper="2.2"', 'lower="0.5" upper="2.6"', 1)
    workspace = load_urdf(tmp_path, text.replace('lower="-2.2"', 'lower="-0.3"')).workspace
    assert workspace.goal_low[1] > 0


def test_gltf_is_rotated_to_z_up_before_scaling(tmp_path):
    box = trimesh.creation.box(bounds=[(0, 0, 0), (0.1, 0.4, 0.2)])
    (part,) = load_mesh_parts(
        write_file(tmp_path / "a.glb", box.export(file_type="glb")), (1, 1, 2)
    )
    np.testing.assert_allclose(part.bounds, [(0, -0.2, 0), (0.1, 0, 0.8)], atol=1e-6)


@pytest.mark.parametrize("directory", ["mine", "parts_extra"])
def test_absent_package_does_not_resolve_to_another(directory, tmp_path):
    write_file(tmp_path / directory / "meshes/a.stl", "")
    assert find_mesh(MESH_URI, tmp_path / directory / "urdf/arm.urdf") is None


def test_manifest_overrides_an_archive_suffix(tmp_path):
    write_package(tmp_path / "parts-extra", "other")
    assert find_mesh(MESH_URI, tmp_path / "parts-extra/urdf/arm.urdf") is None


def test_nested_package_is_found_on_ros_package_path(tmp_path, monkeypatch):
    write_package(tmp_path / "ros/archive/parts", "parts")
    write_file(tmp_path / "ros/archive/CATKIN_IGNORE", "")
    (tmp_path / "ros/cycle").symlink_to(tmp_path / "ros")
    expected = write_package(tmp_path / "ros/vendor/repository/renamed", "parts")
    monkeypatch.setenv("ROS_PACKAGE_PATH", str(tmp_path / "ros"))
    assert find_mesh(MESH_URI, tmp_path / "mine/arm.urdf") == expected


def test_nested_package_is_found_in_the_workspace(tmp_path):
    expected = write_package(tmp_path / "src/vendor/parts", "parts")
    assert find_mesh(MESH_URI, tmp_path / "src/mine/urdf/arm.urdf") == expected


def test_digest_covers_mesh_content_and_not_its_path(tmp_path):
    def compute_digest(name, width):
        write_file(
            tmp_path / name, trimesh.creation.box((width, 0.05, 0.4)).export(file_type="stl")
        )
        return load_urdf(tmp_path, make_arm_urdf(mesh=name)).digest

    original = compute_digest("a.stl", 0.05)
    assert compute_digest("moved/b.stl", 0.05) == original
    assert compute_digest("a.stl", 0.06) != original


def test_xacro_robot_name_uses_its_declared_default(tmp_path):
    header = '<robot xmlns:xacro="http://wiki.ros.org/xacro" name="$(arg name)">'
    text = make_arm_urdf().replace(
        '<robot name="made">', header + '<xacro:arg name="name" default="made"/>'
    )
    expected = load_urdf(tmp_path, make_arm_urdf()).digest
    assert load_urdf(tmp_path, text, "arm.urdf.xacro").digest == expected


def test_undefined_xacro_argument_is_named(tmp_path):
    text = make_arm_urdf().replace('name="made"', 'name="$(arg name)"')
    with pytest.raises(InputError, match=r'Add name="VALUE" to task\.xacro_args'):
        load_urdf(tmp_path, text, "arm.urdf.xacro")
