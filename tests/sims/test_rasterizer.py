"""The rasterizer, against PyBullet's renderer and closed forms."""

import numpy as np
import pytest
import trimesh

from simyard.sims.physics.bullet import create_visual_body, pybullet
from simyard.sims.rendering import scene
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.mesh_window import MeshWindow
from simyard.sims.rendering.meshes import (
    MeshInstance,
    decimate_mesh,
    make_box_mesh,
    make_pose,
    make_sphere_mesh,
)
from simyard.sims.rendering.palette import BACKGROUND_COLOR
from simyard.sims.rendering.rasterizer import Rasterizer

CAMERA = PinholeCamera((200, 160), (2, -4, 2), (0, 0, 0), 45)
CHANNEL_COLORS = 255 * np.eye(3)


def make_boxes(seed):
    """Return centers and half extents. The first box extends behind the camera."""
    centers, half_extents = np.random.default_rng(seed).uniform(0.1, 1, (2, 8, 3))
    centers = 3 * centers - 1.5
    half_extents = half_extents / 2
    centers[0] = (0, 0, -1.5)
    half_extents[0] = (3, 6, 0.1)
    return centers, half_extents


def make_instances(seed):
    return [
        MeshInstance(make_box_mesh(half_extent), make_pose(center), CHANNEL_COLORS[index % 3])
        for index, (center, half_extent) in enumerate(zip(*make_boxes(seed), strict=True))
    ]


def classify_pixels(image):
    """Return each pixel's dominant channel, or -1 for gray."""
    pixels = np.array(image)[..., :3]
    return np.where(np.ptp(pixels, axis=2) > 60, pixels.argmax(axis=2), -1)


@pytest.mark.parametrize("seed", range(3))
def test_visible_surfaces_match_pybullet(seed):
    renderer = scene.SceneRenderer(CAMERA, window=False)
    for index, (center, half_extent) in enumerate(zip(*make_boxes(seed), strict=True)):
        create_visual_body(renderer.client, np.eye(3)[index % 3], center, halfExtents=half_extent)
    expected = classify_pixels(renderer.render_image(supersampling=2))
    renderer.close()
    actual = classify_pixels(Rasterizer(CAMERA).render(make_instances(seed)))
    assert set(expected.ravel()) == {-1, 0, 1, 2}
    assert np.mean(actual == expected) > 0.98


def test_static_instances_occlude_in_every_frame():
    instances = make_instances(0)
    expected = classify_pixels(Rasterizer(CAMERA).render(instances))
    rasterizer = Rasterizer(CAMERA, instances[::2])
    rasterizer.render(make_instances(1))
    assert np.mean(classify_pixels(rasterizer.render(instances[1::2])) == expected) > 0.995


def test_sphere_covers_its_projected_area():
    sphere = MeshInstance(make_sphere_mesh(1), make_pose(0), (0, 0, 0))
    coverage = 1 - np.array(Rasterizer(CAMERA).render([sphere])) / BACKGROUND_COLOR
    focal_length = 80 / np.tan(np.radians(22.5))
    expected = np.pi * focal_length**2 / (np.dot(CAMERA.eye, CAMERA.eye) - 1)
    assert coverage[..., 0].sum() == pytest.approx(expected, rel=0.015)


def test_shadow_lies_below_its_instance():
    box = MeshInstance(make_box_mesh(0.2), make_pose((0.5, 0.3, 1)), (0, 0, 0))
    image = Rasterizer(CAMERA).render([box.make_shadow(-0.5, (10, 20, 30))])
    below, center = CAMERA.project_points(np.array([(0.5, 0.3, -0.5), (0.5, 0.3, 1)]))
    assert image.getpixel(below) == (10, 20, 30)
    assert image.getpixel(center) == BACKGROUND_COLOR


def test_decimation_keeps_the_volume():
    dense = make_sphere_mesh(1)
    mesh = decimate_mesh(dense, 0.3)
    assert len(mesh.faces) < len(dense.faces) / 2
    volume = trimesh.Trimesh(mesh.vertices, mesh.faces).volume
    assert volume == pytest.approx(4 / 3 * np.pi, rel=0.1)


def test_window_shows_the_latest_instances(monkeypatch):
    monkeypatch.setattr(scene, "open_window", lambda: pybullet.connect(pybullet.DIRECT))
    window = MeshWindow(CAMERA)
    instances = make_instances(0)[1:]
    window.show(instances[:2] + make_instances(1))
    window.show(instances)
    actual = classify_pixels(window.render_image(supersampling=2))
    window.close()
    assert np.mean(actual == classify_pixels(Rasterizer(CAMERA).render(instances))) > 0.98
