"""Validate, estimate and combine the links' inertias, and fit masses to the effort limits."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from simyard.sims.arm.bodies import Bodies
from simyard.sims.arm.geometry.meshes import ConvexPiece
from simyard.sims.arm.importer.tree import Link
from simyard.sims.arm.robot import KinematicChain
from simyard.sims.arm.simulation.dynamics import MAX_HOLDING_FRACTION, compute_gravity_efforts
from simyard.sims.common.arrays import Array

_DENSITY = 600.0  # kg/m3 of a link's bounding box, about that of the iiwa's and the UR5's links
_ROUNDING_TOLERANCE = 0.05  # Fraction of the largest principal moment
_MAX_DENSITY = 1e6  # kg/m3: 44 times osmium's, so that rounded values pass
_ESTIMATED_LOAD_FRACTION = 0.6  # Of the effort that the file's masses leave unused
_MIN_UNUSED_FRACTION = 0.05


class MassProperties(NamedTuple):
    mass: float
    center: Array
    inertia: Array
    """[3, 3], about `center`."""


class InertiaEstimator:
    """Computes rigid bodies' mass properties, and estimates invalid ones from bounding boxes."""

    def __init__(
        self,
        links_with_mass: list[Link],
        arm_length: float,
        *,
        has_missing_shapes: bool,
        trust_inertias: bool,
    ) -> None:
        self._links_with_mass = links_with_mass
        self._arm_length = arm_length
        # Shapes may cover only part of a body, and fallback capsules do not bound its size.
        self._min_radius = (0.5 if has_missing_shapes else 0.1) * arm_length
        self._trust_inertias = trust_inertias
        self.estimated_links: dict[str, list[str]] = {"mass": [], "inertia": []}

    def compute_body(
        self, links: list[Link], poses: dict[str, Array], pieces: list[ConvexPiece], pivot: Array
    ) -> MassProperties:
        """Return the properties of the body that has `links` at `poses`, and a joint at `pivot`."""
        point_shape = ConvexPiece(pivot[None], 0.01 * self._arm_length)
        bounds = np.vstack([piece.get_bounds() for piece in pieces or [point_shape]])
        sides = np.maximum(np.ptp(bounds, axis=0), 0.02 * self._arm_length)
        unit_box_inertia = np.diag((sides**2).sum() - sides**2) / 12  # Per kilogram
        max_radius = max(2 * float(np.linalg.norm(sides)), self._min_radius)
        parts = []
        for link in (link for link in links if link.mass):
            pose = poses[link.name] @ link.inertial_pose
            inertia = pose[:3, :3] @ link.inertia @ pose[:3, :3].T
            is_valid = self._trust_inertias or is_physical_inertia(inertia, link.mass, max_radius)
            if not (link.is_compiled or (is_valid and self._has_distinct_inertia(link))):
                inertia = link.mass * unit_box_inertia
                self.estimated_links["inertia"].append(link.name)
            parts.append(MassProperties(link.mass, pose[:3, 3], inertia))
        if parts:
            return combine_masses(parts)
        self.estimated_links["mass"].append(links[0].name)
        mass = _DENSITY * float(sides.prod())
        center = (bounds.min(axis=0) + bounds.max(axis=0)) / 2
        return MassProperties(mass, center, mass * unit_box_inertia)

    def _has_distinct_inertia(self, link: Link) -> bool:
        """Return False for a placeholder inertia: one that links of three masses share."""
        masses = {x.mass for x in self._links_with_mass if np.array_equal(x.inertia, link.inertia)}
        return len(masses) < 3


def combine_masses(parts: list[MassProperties]) -> MassProperties:
    """Combine `parts` into one rigid body, by the parallel-axis theorem."""
    mass = sum(part.mass for part in parts)
    center = np.asarray(sum(part.mass * part.center for part in parts)) / mass
    inertia = np.zeros((3, 3))
    for part in parts:
        offset = part.center - center
        inertia += part.inertia + part.mass * (
            offset @ offset * np.eye(3) - np.outer(offset, offset)
        )
    return MassProperties(mass, center, inertia)


def stack_bodies(bodies: list[MassProperties]) -> Bodies:
    rows = []
    for mass, center, inertia in bodies:
        moments, axes = np.linalg.eigh(inertia)
        axes[:, 0] *= np.sign(np.linalg.det(axes))
        # A rod with zero inertia about its own axis cannot be simulated.
        moments = np.maximum(moments, 1e-4 * moments[-1])
        quaternion = Rotation.from_matrix(axes).as_quat()
        rows.append((mass, center, axes * moments @ axes.T, moments, quaternion))
    return Bodies(*map(np.array, zip(*rows, strict=True)))


def is_physical_inertia(inertia: Array, mass: float, max_radius: float) -> bool:
    """Return whether `mass` kg within `max_radius` meters of its center can have `inertia`."""
    smallest, middle, largest = np.linalg.eigvalsh(inertia)
    # The trace is 2 m r^2, where r is the mass's RMS distance from its center.
    squared_radius = (smallest + middle + largest) / (2 * mass)
    densest_sphere_radius = (3 * mass / (4 * np.pi * _MAX_DENSITY)) ** (1 / 3)
    return bool(
        smallest > -1e-3 * largest
        and smallest + middle >= (1 - _ROUNDING_TOLERANCE) * largest
        and 0.6 * densest_sphere_radius**2 <= squared_radius <= max_radius**2
    )


def scale_bodies(bodies: Bodies, factors: Array) -> Bodies:
    """Multiply each body's mass and inertia by its entry of `factors` [bodies]."""
    return bodies._replace(
        masses=bodies.masses * factors,
        inertias=bodies.inertias * factors[:, None, None],
        principal_moments=bodies.principal_moments * factors[:, None],
    )


def compute_mass_scale(
    chain: KinematicChain,
    bodies: Bodies,
    *,
    is_estimated: Array,
    effort_limits: Array,
    poses: Array,
) -> float:
    """Return the factor for the estimated masses with which the joints can hold `poses`.

    It is 1 if they already can. An entry of 0 in `effort_limits` means no limit.
    """
    subsets = (scale_bodies(bodies, mask.astype(float)) for mask in (~is_estimated, is_estimated))
    specified_load, estimated_load = (
        np.abs(compute_gravity_efforts(chain, subset, poses)).max(axis=0) for subset in subsets
    )
    unused_effort = np.maximum(
        MAX_HOLDING_FRACTION * effort_limits - specified_load, _MIN_UNUSED_FRACTION * effort_limits
    )
    has_limit = effort_limits > 0
    overload = (estimated_load[has_limit] / unused_effort[has_limit]).max(initial=0)
    return 1.0 if overload <= 1 else float(_ESTIMATED_LOAD_FRACTION / overload)
