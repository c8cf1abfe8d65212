"""Cameras that render a batch of environments, each with its own colors, light and camera poses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_cached
from simyard.sims.rendering.camera import PinholeCamera
from simyard.sims.rendering.meshes import Mesh
from simyard.sims.rendering.rasterizer import PIXEL_TO_SAMPLE, draw_triangles, resolve_samples

# The half-ranges of an episode's uniform samples, at a spread of 1
_CHANNEL_JITTER = 20.0  # Of 255, for each channel of each material
_BRIGHTNESS_JITTER = 0.15  # Fraction, for each material
_TINT_JITTER = 0.05  # Fraction, for each channel of the light
_INTENSITY_JITTER = 0.15  # Fraction, for the ambient and the directional light
_LIGHT_SLOPE_JITTER = 0.8  # The light's horizontal components, over its vertical one
_ROLL_JITTER = 0.015  # rad
_AMBIENT = 0.6
_DIFFUSE = 0.4


class Part(NamedTuple):
    mesh: Mesh
    color: tuple[float, ...]
    """Nominal RGB, from 0 to 255. Parts with equal colors are one material."""
    body_index: int = 0


class RigCamera(NamedTuple):
    camera: PinholeCamera
    jitter: float
    """The half-range of each coordinate of the eye and of the target, in meters."""
    is_mounted: bool = False
    """Whether `camera` is in the moving frame `mount_frames`. It then sees no static part."""


class RigSpec(NamedTuple):
    cameras: dict[str, RigCamera]
    parts: Sequence[Part]
    background_color: tuple[float, ...]
    static_parts: Sequence[Part] = ()
    """In the world's frame. They are rendered once for each episode, and occlude no other part."""


class _PackedParts(NamedTuple):
    mesh: Mesh
    offsets: Array
    """[parts + 1, 2]: the first vertex and the first face of each part."""
    body_indices: Array
    material_indices: Array


class CameraRig:
    """An environment's images depend only on its own generator and poses, never on the batch."""

    def __init__(self, count: int, spec: RigSpec, spread: float) -> None:
        """`spread` scales every random variation of the appearance."""
        self._spec = spec
        self._spread = spread
        part_colors = (part.color for part in (*spec.parts, *spec.static_parts))
        materials = list(dict.fromkeys([spec.background_color, *part_colors]))
        self._nominal_colors = np.array(materials, float)
        self._parts = _pack_parts(spec.parts, materials)
        self._static_parts = spec.static_parts and _pack_parts(spec.static_parts, materials)
        self._colors = np.zeros((count, len(materials), 3))
        self._lights = np.zeros((count, 4))
        """The directional light's vector, and the ambient intensity."""
        self.projections = {name: np.zeros((count, 3, 4)) for name in spec.cameras}
        """Each environment's `PinholeCamera.world_to_image`."""
        self._backgrounds = {
            name: np.zeros((count, *camera.size[::-1], 3), np.uint8)
            for name, (camera, _, _) in spec.cameras.items()
        }

    def randomize_appearance(
        self, indices: Array, generators: Sequence[np.random.Generator]
    ) -> None:
        """Sample the colors, light and camera poses of `indices`, from `generators[index]`."""
        for index in indices:
            self._sample_appearance(index, generators[index])
        lights = self._lights[indices]
        brightness = np.minimum(lights[:, 2:3] + lights[:, 3:], 1)  # Of a level surface
        for name, backgrounds in self._backgrounds.items():
            colors = np.rint(brightness * self._colors[indices, 0]).astype(np.uint8)
            _, height, width, _ = backgrounds.shape
            images = np.tile(colors, height * width).reshape(-1, height, width, 3)
            if isinstance(self._static_parts, _PackedParts):
                frames = np.tile(np.eye(3, 4), (len(indices), 1, 1, 1))
                projections = self.projections[name][indices]
                _draw_parts(
                    images, self._static_parts, frames, projections, self._colors[indices], lights
                )
            backgrounds[indices] = images

    def render_images(
        self, indices: Array, body_frames: Array, mount_frames: Array | None = None
    ) -> dict[str, Array]:
        """Return each camera's uint8 images, [len(indices), rows, columns, 3].

        `body_frames` is [len(indices), bodies, 3, 4], and `mount_frames` is [len(indices), 3, 4].
        """
        images = {name: backgrounds[indices] for name, backgrounds in self._backgrounds.items()}
        colors = self._colors[indices]
        lights = self._lights[indices]
        for name, rig_camera in self._spec.cameras.items():
            projections = self.projections[name][indices]
            if rig_camera.is_mounted:
                assert mount_frames is not None
                projections[..., :3] = projections[..., :3] @ mount_frames[..., :3].mT
                projections[..., 3:] -= projections[..., :3] @ mount_frames[..., 3:]
            _draw_parts(images[name], self._parts, body_frames, projections, colors, lights)
        return images

    def _sample_appearance(self, index: int, generator: np.random.Generator) -> None:
        def sample(half_range: float, *shape: int) -> Array:
            return self._spread * half_range * generator.uniform(-1, 1, shape)

        material_count = len(self._nominal_colors)
        colors = self._nominal_colors + sample(_CHANNEL_JITTER, material_count, 3)
        gains = 1 + sample(_BRIGHTNESS_JITTER, material_count, 1) + sample(_TINT_JITTER, 3)
        self._colors[index] = (gains * colors).clip(0, 255)
        direction = np.append(sample(_LIGHT_SLOPE_JITTER, 2), 1)
        diffuse, ambient = (1 + sample(_INTENSITY_JITTER, 2)) * (_DIFFUSE, _AMBIENT)
        self._lights[index] = *(diffuse / np.linalg.norm(direction) * direction), ambient
        for name, (camera, jitter, _) in self._spec.cameras.items():
            self.projections[name][index] = replace(
                camera,
                eye=(camera.eye + sample(jitter, 3)).tolist(),
                target=(camera.target + sample(jitter, 3)).tolist(),
                up=(camera.up + sample(_ROLL_JITTER, 3)).tolist(),
            ).world_to_image


def _pack_parts(parts: Sequence[Part], materials: list[tuple[float, ...]]) -> _PackedParts:
    meshes = [part.mesh for part in parts]
    return _PackedParts(
        mesh=Mesh(*map(np.concatenate, zip(*meshes, strict=True))),
        offsets=np.cumsum([(0, 0), *((len(mesh.vertices), len(mesh.faces)) for mesh in meshes)], 0),
        body_indices=np.array([part.body_index for part in parts]),
        material_indices=np.array([materials.index(part.color) for part in parts]),
    )


@jit_cached
def _draw_parts(
    images: Array,
    parts: _PackedParts,
    body_frames: Array,
    projections: Array,
    colors: Array,
    lights: Array,
) -> None:
    """Draw `parts` over `images`. Every other array has a row for each image."""
    count, height, width, _ = images.shape
    vertices, normals, faces = parts.mesh
    inverse_depths = np.zeros((2 * height, 2 * width), np.float32)
    empty_depths = np.zeros((2 * height, 2 * width), np.float32)
    samples = np.zeros((2 * height, 2 * width), np.uint32)
    spans = np.zeros((height, 2), np.int64)
    projected = np.empty((len(vertices), 5))
    projection = np.empty((3, 4))
    body_lights = np.zeros((3, 3))
    for i in range(count):
        view = projections[i]
        for part in range(len(parts.body_indices)):
            frame = body_frames[i, parts.body_indices[part]]
            for column in range(4):
                for row in range(3):
                    total = view[row, 3] if column == 3 else 0.0
                    for axis in range(3):
                        total += view[row, axis] * frame[axis, column]
                    projection[row, column] = total
                for row in range(2):
                    projection[row, column] *= PIXEL_TO_SAMPLE[row, row]
                    projection[row, column] += PIXEL_TO_SAMPLE[row, 2] * projection[2, column]
            for column in range(3):
                body_lights[0, column] = 0.0
                for axis in range(3):
                    body_lights[0, column] += lights[i, axis] * frame[axis, column]
            start, stop = parts.offsets[part], parts.offsets[part + 1]
            draw_triangles(
                vertices[start[0] : stop[0]],
                normals[start[0] : stop[0]],
                faces[start[1] : stop[1]],
                projection,
                body_lights,
                lights[i, 3],
                colors[i, parts.material_indices[part]],
                projected,
                inverse_depths,
                samples,
                spans,
            )
        resolve_samples(samples, spans, inverse_depths, empty_depths, images[i])
