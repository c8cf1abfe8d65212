"""The mass properties of the rigid bodies of an arm or a gripper."""

from typing import NamedTuple

from simyard.sims.common.arrays import Array


class Bodies(NamedTuple):
    """The mass properties of each moving body."""

    masses: Array
    centers_of_mass: Array
    inertias: Array
    """[bodies, 3, 3], about the centers of mass."""
    principal_moments: Array
    principal_quaternions: Array
    """The inertias in PyBullet's form: principal moments, and quaternions of the principal axes."""
