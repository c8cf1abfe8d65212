"""A scene's robot and objects, as meshes to render."""

from collections.abc import Sequence

import numpy as np

from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.arm.visuals import Visual, load_visual_meshes
from simyard.sims.rendering.meshes import MeshInstance, decimate_mesh
from simyard.sims.scene.kinematics import SceneKinematics
from simyard.sims.scene.scene import Scene
from simyard.sims.scene.spec import SceneSpec

# Decimation cells, as fractions of the robot's size
_CELL_SIZE = 1 / 250
_SHADOW_CELL_SIZE = 1 / 60


class SceneVisuals:
    def __init__(
        self, spec: SceneSpec, visuals: Sequence[Visual], object_colors: Sequence[Sequence[float]]
    ) -> None:
        """`visuals` are as in `Robot.visuals`, by link. A link with none shows its pieces."""
        self._spec = spec
        parts = load_visual_meshes(visuals)
        drawn_links = {part.body_index for part in parts}
        parts += load_visual_meshes(
            [
                _describe_piece(index, piece)
                for index, link in enumerate(spec.links)
                if index not in drawn_links
                for piece in link.pieces
            ]
        )
        size = float(np.linalg.norm(np.ptp(spec.get_link_origins(), axis=0)))
        self._parts = [
            part._replace(mesh=decimate_mesh(part.mesh, _CELL_SIZE * size)) for part in parts
        ]
        self._shadow_meshes = [decimate_mesh(part.mesh, _SHADOW_CELL_SIZE * size) for part in parts]
        object_visuals = [
            _describe_piece(len(spec.links) + index, piece)
            | {"colour": [value / 255 for value in object_colors[index % len(object_colors)]]}
            for index, item in enumerate(spec.objects)
            for piece in item.pieces
        ]
        object_parts = load_visual_meshes(object_visuals)
        self._parts += object_parts
        self._shadow_meshes += [part.mesh for part in object_parts]
        self._kinematics = SceneKinematics(spec)

    def get_instances(self, scene: Scene, index: int) -> list[MeshInstance]:
        """Return the links and then the objects of simulation `index`."""
        (frames,) = self._kinematics.compute_body_frames(scene, np.array([index]))
        return [MeshInstance(mesh, frames[body], color) for body, mesh, color in self._parts]

    def make_shadows(
        self, instances: Sequence[MeshInstance], color: Sequence[float]
    ) -> list[MeshInstance]:
        """Return the shadows on the ground of a result of `get_instances`."""
        return [
            instance._replace(mesh=mesh).make_shadow(self._spec.ground_height, color)
            for instance, mesh in zip(instances, self._shadow_meshes, strict=True)
        ]


def _describe_piece(body: int, piece: ConvexPiece) -> dict[str, object]:
    padding = float(piece.padding)
    return {"body": body, "kind": "hull", "points": piece.points.tolist(), "padding": padding}
