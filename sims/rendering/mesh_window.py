"""An interactive PyBullet window that shows the meshes that the rasterizer would draw."""

import tempfile
from collections.abc import Sequence

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from simyard.sims.physics.bullet import pybullet
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.meshes import Mesh, MeshInstance
from simyard.sims.rendering.scene import SceneRenderer


class MeshWindow(SceneRenderer):
    def __init__(self, camera: PinholeCamera) -> None:
        super().__init__(camera, window=True)
        self._bodies: list[tuple[Mesh, int]] = []

    def show(self, instances: Sequence[MeshInstance]) -> None:
        """Poses must be rigid. Bodies are rebuilt from the first index whose mesh has changed."""
        instances = [instance for instance in instances if len(instance.mesh.faces)]
        for index, (mesh, pose, color, _) in enumerate(instances):
            if index == len(self._bodies) or self._bodies[index][0] is not mesh:
                self._remove_bodies(index)
                self._bodies.append((mesh, self._create_body(mesh)))
            body_id = self._bodies[index][1]
            self.set_pose(body_id, pose[:, 3], Rotation.from_matrix(pose[:, :3]).as_quat())
            rgba = [*np.divide(color, 255), 1]
            pybullet.changeVisualShape(body_id, -1, rgbaColor=rgba, physicsClientId=self.client)
        self._remove_bodies(len(instances))

    def _remove_bodies(self, first_index: int) -> None:
        while len(self._bodies) > first_index:
            pybullet.removeBody(self._bodies.pop()[1], physicsClientId=self.client)

    def _create_body(self, mesh: Mesh) -> int:
        # Meshes are passed as files, since PyBullet limits the vertex count of Python arguments.
        with tempfile.TemporaryDirectory() as directory:
            path = f"{directory}/mesh.obj"
            trimesh.Trimesh(
                mesh.vertices, mesh.faces, vertex_normals=mesh.normals, process=False
            ).export(path, include_normals=True)
            shape_id = pybullet.createVisualShape(
                pybullet.GEOM_MESH, fileName=path, physicsClientId=self.client
            )
            return int(pybullet.createMultiBody(0, -1, shape_id, physicsClientId=self.client))
