"""The cameras of `task.sensing=pixels`: one that faces the table, and one on the wrist."""

from typing import TYPE_CHECKING

import numpy as np

from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.camera_rig import Part, RigCamera, RigSpec
from simyard.sims.rendering.meshes import Mesh, make_polytope_mesh
from simyard.sims.scene.shapes import get_hull_vertices, simplify_pieces

if TYPE_CHECKING:
    from simyard.sims.arm.manipulation.model import ManipulationModel

OBJECT_COLORS = (60, 120, 215), (235, 150, 40), (60, 165, 95), (205, 70, 80)
_TABLE_COLOR = 165, 160, 150
_ARM_COLOR = 220, 220, 220
_FINGER_COLOR = 60, 60, 60
_DIRECTION_COUNT = 12  # A hull keeps its extreme points in these directions, and along the axes.
_WRIST_FOV_DEGREES = 110
_WRIST_TILT = 0.45  # rad, towards the fingers
# Fractions of the object's width
_WRIST_CLEARANCE = 0.4
_WRIST_JITTER = 0.05
_FRONT_JITTER = 0.5


def make_rig_spec(model: ManipulationModel) -> RigSpec:
    """The bodies are the links, as their collision hulls, and then the objects."""
    arm_link_count = len(model.chain.axes) + 1
    parts = [
        Part(_make_mesh(piece), _ARM_COLOR if index < arm_link_count else _FINGER_COLOR, index)
        for index, link in enumerate(model.links)
        for piece in link.pieces
    ]
    parts += [
        Part(_make_mesh(piece), OBJECT_COLORS[index % len(OBJECT_COLORS)], len(model.links) + index)
        for index, item in enumerate(model.scene_spec.objects)
        for piece in item.pieces
    ]
    cameras = {"camera": _make_front_camera(model), "wrist_camera": _make_wrist_camera(model)}
    return RigSpec(cameras, parts, _TABLE_COLOR)


def _make_mesh(piece: ConvexPiece) -> Mesh:
    hull = ConvexPiece(get_hull_vertices(piece))
    return make_polytope_mesh(simplify_pieces([hull], _DIRECTION_COUNT).points)


def _make_front_camera(model: ManipulationModel) -> RigCamera:
    """It faces the arm from across the table's region, 40 degrees from above."""
    layout = model.layout
    forward = np.append(layout.center[:2] - model.chain.pivots[0, :2], 0)
    size = layout.half_extents.max() + 2 * model.shape.width
    target = layout.center + np.array([0, 0, 0.3 * size])
    eye = target + size * (2.3 * forward / np.linalg.norm(forward) + (0, 0, 1.9))
    camera = PinholeCamera((model.settings.image_size,) * 2, eye.tolist(), target.tolist(), 42)
    return RigCamera(camera, _FRONT_JITTER * model.shape.width)


def _make_wrist_camera(model: ManipulationModel) -> RigCamera:
    """It is at the edge of the palm, in the tool's frame, and looks past the fingers."""
    width = model.shape.width
    tool_pose = model.grasp.tool_pose
    pieces = model.links[model.chain.tool_frame].pieces
    points = np.vstack([tool_pose[:, 3], *map(get_hull_vertices, pieces)])
    palm_points = (points - tool_pose[:, 3]) @ tool_pose[:, :3]
    top_height = model.shape.extents[2] - model.shape.rest_height - model.grasp.grasp_height
    depth = -max(top_height, 0) - _WRIST_CLEARANCE * width
    # It must clear the grasped object, and any part of the palm that is in front of it.
    half_width = palm_points[palm_points[:, 2] > depth, 0].max(initial=0.75 * width)
    offset = half_width + _WRIST_CLEARANCE * width
    eye = np.array([offset, 0, depth])
    target = eye + 4 * width * np.array([-np.sin(_WRIST_TILT), 0, np.cos(_WRIST_TILT)])
    size = (model.settings.image_size,) * 2
    camera = PinholeCamera(size, eye.tolist(), target.tolist(), _WRIST_FOV_DEGREES, up=(1, 0, 0))
    return RigCamera(camera, _WRIST_JITTER * width, is_mounted=True)
