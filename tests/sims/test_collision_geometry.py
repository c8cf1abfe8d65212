"""Concave and many-part collision geometry, against distances to the original shapes."""

import numpy as np
import pytest
import trimesh
from urdf_builders import make_arm_urdf

from simyard.sims.arm.geometry.collision import is_in_collision
from simyard.sims.arm.geometry.concavity import compute_patch_concavity
from simyard.sims.arm.geometry.decomposition import decompose_mesh, merge_convex_pieces
from simyard.sims.arm.geometry.gjk import compute_hull_distance
from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.arm.library import load_robot
from simyard.sims.common.errors import InputError

POST_AZIMUTHS = np.arange(14) * 2 * np.pi / 14
IDENTITY = np.eye(3, 4)


def list_cell_boxes(radius):
    """Return (size, center) of 14 posts around the arm."""
    centers = np.column_stack([radius * np.cos(POST_AZIMUTHS), radius * np.sin(POST_AZIMUTHS)])
    return [((0.03, 0.03, 1.2), (x, y, 0.6)) for x, y in centers]


def format_box(size, center):
    origin = f'<origin xyz="{" ".join(map(str, center))}"/>'
    geometry = f'<geometry><box size="{" ".join(map(str, size))}"/></geometry>'
    return f"<collision>{origin}{geometry}</collision>"


def load_arm(directory, **collisions):
    """Load an arm with extra collision elements on the named links."""
    urdf = make_arm_urdf()
    for name, elements in collisions.items():
        urdf = urdf.replace(f'<link name="{name}">', f'<link name="{name}">{elements}')
    (directory / "cell.urdf").write_text(urdf)
    return load_robot(str(directory / "cell.urdf"), None, {})


def export_mesh(directory, mesh):
    mesh.export(directory / "cell.stl")
    return '<collision><geometry><mesh filename="cell.stl"/></geometry></collision>'


def is_colliding(robot, *angles):
    return is_in_collision(robot.chain, robot.shapes, np.array([angles], float))[0]


def get_distance(pieces, point):
    return min(
        compute_hull_distance(
            piece.points, IDENTITY, point[None], IDENTITY, (0.0, 0.0, 1.0), np.inf
        )
        - piece.padding
        for piece in pieces
    )


@pytest.mark.parametrize("as_mesh", [False, True])
def test_arm_hits_posts_and_passes_between_them(as_mesh, tmp_path):
    boxes = list_cell_boxes(0.6)
    elements = "".join(format_box(*box) for box in boxes)
    if as_mesh:
        parts = [trimesh.creation.box(size).apply_translation(center) for size, center in boxes]
        elements = export_mesh(tmp_path, trimesh.util.concatenate(parts))
    robot = load_arm(tmp_path, base=elements)
    for azimuth in POST_AZIMUTHS[:4]:
        assert is_colliding(robot, azimuth, np.pi / 2, 0, 0)
        assert not is_colliding(robot, azimuth + np.pi / 14, np.pi / 2, 0, 0)


def test_upper_arm_hits_a_post_on_the_base(tmp_path):
    """The pan and shoulder axes cross, which exempts only the mount from this check."""
    robot = load_arm(tmp_path, base=format_box((0.03, 0.03, 0.5), (0.2, 0, 0.25)))
    assert is_colliding(robot, 0, np.pi / 2, 0, 0)
    assert not is_colliding(robot, 1, np.pi / 2, 0, 0)


def test_upper_arm_hits_the_wall_that_carries_it(tmp_path):
    robot = load_arm(tmp_path, base=format_box((0.2, 2, 0.6), (-0.127, 0, 0.3)))
    assert is_colliding(robot, 0, -0.3, 1.5, 0)
    assert not is_colliding(robot, 0, 0.8, 0.5, 0)


def test_ceiling_that_blocks_most_poses_is_checked(tmp_path):
    robot = load_arm(tmp_path, base=format_box((3, 3, 1), (0, 0, 0.92)))
    assert is_colliding(robot, 0, 1.2, 0, 0)
    assert not is_colliding(robot, 0, np.pi / 2, 0, 0)


def test_connected_enclosure_stops_the_arm_at_its_wall(tmp_path):
    wall = trimesh.creation.annulus(0.7, 0.72, 1.2).apply_translation((0, 0, 0.6))
    robot = load_arm(tmp_path, base=export_mesh(tmp_path, wall))
    # The straight arm is 0.9 m long, and its hand is 1 cm in half-width.
    for azimuth in np.linspace(-2, 2, 9):
        assert is_colliding(robot, azimuth, np.arcsin(0.705 / 0.9), 0, 0)
        assert not is_colliding(robot, azimuth, np.arcsin(0.67 / 0.9), 0, 0)


def test_shape_that_always_overlaps_is_reported(tmp_path):
    robot = load_arm(tmp_path, base=format_box((3, 3, 3), (0, 0, 0)))
    assert any("overlap" in note for note in robot.notes)


def test_torus_is_covered_and_keeps_its_hole():
    torus = trimesh.creation.torus(0.4, 0.04, 24, 12)
    pieces = decompose_mesh([torus], arm_length=1.0)
    assert max(get_distance(pieces, point) for point in torus.triangles_center[::5]) < 1e-3
    assert get_distance(pieces, np.zeros(3)) == pytest.approx(0.36, abs=0.02)


def test_closed_room_keeps_its_interior():
    inner_wall = trimesh.creation.box((1.96, 1.96, 1.96))
    inner_wall.invert()
    pieces = decompose_mesh([trimesh.creation.box((2, 2, 2)), inner_wall], arm_length=1.0)
    for point in np.random.default_rng(0).uniform(-0.9, 0.9, (20, 3)):
        assert get_distance(pieces, point) == pytest.approx(0.98 - np.abs(point).max(), abs=0.02)


def test_concavity_of_an_open_box_is_the_distance_to_its_walls():
    box = trimesh.creation.box((1, 1, 1))
    closed = np.array(box.triangles)
    lidless = closed[box.face_normals[:, 2] < 0.5]
    assert compute_patch_concavity(closed, closed, 0.01) == 0.01
    assert compute_patch_concavity(lidless, lidless, 0.01) == pytest.approx(0.5, abs=0.02)


def test_convex_mesh_stays_one_piece():
    assert len(decompose_mesh([trimesh.creation.icosphere(2, 0.4)], arm_length=1.0)) == 1


def test_spheres_along_a_link_are_merged():
    spheres = [ConvexPiece(np.array([[0, 0, z]]), 0.04) for z in np.linspace(0, 0.4, 20)]
    (capsule,) = merge_convex_pieces(spheres, arm_length=1.0)
    assert get_distance([capsule], np.array([0.1, 0, 0.2])) == pytest.approx(0.06, abs=1e-4)


def test_too_many_shape_pairs_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("simyard.sims.arm.geometry.collision_pairs._MAX_PAIR_COUNT", 20)
    with pytest.raises(InputError, match="the limit is 20"):
        load_arm(tmp_path, base="".join(format_box(*box) for box in list_cell_boxes(0.6)))
