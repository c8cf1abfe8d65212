"""A depth-buffered triangle rasterizer that needs no display or GPU.

Triangles are scan-converted in homogeneous coordinates (Olano and Greer 1997), so one that extends
behind the camera needs no clipping. Back faces are culled. Each pixel has 2x2 samples.
"""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image

from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline, jit_kernel
from simyard.sims.jit.vec3 import (
    ZERO,
    Vec3,
    add_scaled,
    cross,
    dot,
    get_row,
    rotate,
    transform_point,
)
from simyard.sims.rendering.camera import LIGHT_DIRECTION, PinholeCamera
from simyard.sims.rendering.meshes import MeshInstance
from simyard.sims.rendering.palette import BACKGROUND_COLOR

_AMBIENT = 0.48
_DIFFUSE_LIGHT = 0.36 * LIGHT_DIRECTION / np.linalg.norm(LIGHT_DIRECTION)
_HEADLIGHT = 0.18  # A light at the camera, which shows the shape of the faces in shade
# Maps pixel coordinates to sample coordinates, in which samples lie at integers.
PIXEL_TO_SAMPLE = np.array([[2, 0, -0.5], [0, 2, -0.5], [0, 0, 1]])


class Rasterizer:
    """`static_instances` are drawn once, onto `background`. Without them, `camera` may change."""

    def __init__(
        self,
        camera: PinholeCamera,
        static_instances: Iterable[MeshInstance] = (),
        background: Image.Image | None = None,
    ) -> None:
        self.camera = camera
        width, height = camera.size
        self._inverse_depths = np.zeros((2 * height, 2 * width), np.float32)
        self._samples = np.zeros((2 * height, 2 * width), np.uint32)
        """Packed as 0x01BBGGRR, or 0 where nothing is drawn."""
        self._spans = np.tile([2 * width, 0], (height, 1))
        """The range of sample columns drawn in each pixel row."""
        self._background = np.array(background or Image.new("RGB", camera.size, BACKGROUND_COLOR))
        for instance in static_instances:
            self._draw_instance(instance)
        self._static_inverse_depths = self._inverse_depths.copy()
        self._background = self._resolve_image()

    def render(self, instances: Iterable[MeshInstance]) -> Image.Image:
        for instance in instances:
            self._draw_instance(instance)
        return Image.fromarray(self._resolve_image())

    def _draw_instance(self, instance: MeshInstance) -> None:
        mesh, pose, color, is_lit = instance
        world_to_sample = PIXEL_TO_SAMPLE @ self.camera.world_to_image
        projection = world_to_sample[:, :3] @ pose
        projection[:, 3] += world_to_sample[:, 3]
        lights = np.zeros((3, 3))
        if is_lit:
            lights[:2] = (_DIFFUSE_LIGHT, _HEADLIGHT * world_to_sample[2, :3]) @ pose[:, :3]
        draw_triangles(
            *mesh,
            projection=projection,
            lights=lights,
            ambient=_AMBIENT if is_lit else 1.0,
            color=np.array(color, float),
            projected=np.empty((len(mesh.vertices), 5)),
            inverse_depths=self._inverse_depths,
            samples=self._samples,
            spans=self._spans,
        )

    def _resolve_image(self) -> Array:
        image: Array = self._background.copy()
        resolve_samples(
            self._samples, self._spans, self._inverse_depths, self._static_inverse_depths, image
        )
        return image


@jit_kernel
def draw_triangles(
    vertices: Array,
    normals: Array,
    faces: Array,
    projection: Array,
    lights: Array,
    ambient: float,
    color: Array,
    projected: Array,
    inverse_depths: Array,
    samples: Array,
    spans: Array,
) -> None:
    """`lights` has the directional light and the headlight.

    `projected` receives each vertex's homogeneous coordinates, sample row and brightness.
    """
    height, width = samples.shape
    for vertex in range(len(vertices)):
        x, y, depth = transform_point(projection, get_row(vertices, vertex))
        diffuse, headlight, _ = rotate(lights, get_row(normals, vertex))
        projected[vertex, 0] = x
        projected[vertex, 1] = y
        projected[vertex, 2] = depth
        projected[vertex, 3] = y / depth
        projected[vertex, 4] = min(ambient + max(diffuse, 0.0) + abs(headlight), 1.0)
    red, green, blue = color[0], color[1], color[2]
    for face in range(len(faces)):
        i, j, k = faces[face, 0], faces[face, 1], faces[face, 2]
        a, b, c = get_row(projected, i), get_row(projected, j), get_row(projected, k)
        determinant = dot(a, cross(b, c))
        if determinant >= 0 or max(a[2], max(b[2], c[2])) <= 0:
            continue
        top = 0.0
        bottom = height - 1.0
        if min(a[2], min(b[2], c[2])) > 0:
            rows = projected[i, 3], projected[j, 3], projected[k, 3]
            top = np.ceil(max(top, min(rows[0], min(rows[1], rows[2]))))
            bottom = min(bottom, max(rows[0], max(rows[1], rows[2])))
        if top > bottom:
            continue
        # At (column, row, 1), each edge function is a barycentric coordinate over the depth.
        scale = 1 / determinant
        edges = (
            add_scaled(ZERO, cross(b, c), scale),
            add_scaled(ZERO, cross(c, a), scale),
            add_scaled(ZERO, cross(a, b), scale),
        )
        depth_plane = add_scaled(add_scaled(edges[0], edges[1], 1.0), edges[2], 1.0)
        light_plane = add_scaled(ZERO, edges[0], projected[i, 4])
        light_plane = add_scaled(light_plane, edges[1], projected[j, 4])
        light_plane = add_scaled(light_plane, edges[2], projected[k, 4])
        left0, right0 = _get_column_bounds(edges[0])
        left1, right1 = _get_column_bounds(edges[1])
        left2, right2 = _get_column_bounds(edges[2])
        for row in range(int(top), int(bottom) + 1):
            left = max(left0[0] * row + left0[1], left1[0] * row + left1[1])
            left = max(left, max(left2[0] * row + left2[1], 0.0))
            right = min(right0[0] * row + right0[1], right1[0] * row + right1[1])
            right = min(right, min(right2[0] * row + right2[1], width - 1.0))
            if left > right:
                continue
            start, stop = math.ceil(left), int(right) + 1
            spans[row >> 1, 0] = min(spans[row >> 1, 0], start)
            spans[row >> 1, 1] = max(spans[row >> 1, 1], stop)
            depth_offset = depth_plane[1] * row + depth_plane[2]
            light_offset = light_plane[1] * row + light_plane[2]
            for column in range(np.uint64(start), np.uint64(stop)):
                inverse_depth = depth_plane[0] * column + depth_offset
                if inverse_depth > inverse_depths[row, column]:
                    inverse_depths[row, column] = inverse_depth
                    light = min((light_plane[0] * column + light_offset) / inverse_depth, 1.0)
                    samples[row, column] = (
                        int(light * red + 0.5)
                        | int(light * green + 0.5) << 8
                        | int(light * blue + 0.5) << 16
                        | 1 << 24
                    )


@jit_inline
def _get_column_bounds(edge: Vec3) -> tuple[tuple[float, float], tuple[float, float]]:
    """Return the lower and upper bound that `edge` >= 0 puts on the column, as (slope, offset).

    A margin closes the cracks that rounding would leave between triangles.
    """
    scale = -1 / (edge[0] if edge[0] else 1e-30)
    if scale < 0:
        return (edge[1] * scale, edge[2] * scale - 1e-6), (0.0, math.inf)
    return (0.0, -math.inf), (edge[1] * scale, edge[2] * scale + 1e-6)


@jit_kernel
def resolve_samples(
    samples: Array, spans: Array, inverse_depths: Array, static_inverse_depths: Array, image: Array
) -> None:
    """Blend the samples into `image`, and reset the buffers for the next frame."""
    for row in range(len(spans)):
        for column in range(spans[row, 0] >> 1, (spans[row, 1] + 1) >> 1):
            totals = np.int64(0)  # 16 bits each of red, blue, green and the sample count
            for sample_index in range(4):
                index = 2 * row + (sample_index >> 1), 2 * column + (sample_index & 1)
                sample = np.int64(samples[index])
                if sample:
                    totals += sample & 0x00FF00FF | (sample & 0xFF00FF00) << 24
                    samples[index] = 0
                    inverse_depths[index] = static_inverse_depths[index]
            if totals:
                for channel in range(3):
                    shift = (0, 32, 16)[channel]
                    background = (4 - (totals >> 48)) * image[row, column, channel]
                    image[row, column, channel] = (background + (totals >> shift & 0xFFFF) + 2) >> 2
        spans[row, 0] = samples.shape[1]
        spans[row, 1] = 0
