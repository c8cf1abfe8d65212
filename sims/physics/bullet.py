"""PyBullet, imported without its banner, and helpers for clients and primitive bodies.

If it is not installed, this module still imports, and any use of `pybullet` raises an InputError.
"""

import ctypes
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from simyard.sims.common.errors import InputError

__all__ = [
    "HAS_PYBULLET",
    "INSTALL_HINT",
    "create_static_box",
    "create_visual_body",
    "disconnect_client",
    "open_window",
    "pybullet",
    "require_pybullet",
    "set_time_step",
    "use_direct_solver",
]

Vector3 = Sequence[float]
INSTALL_HINT = (
    "Install it with `pip install numpy setuptools && pip install --no-build-isolation pybullet`, "
    "which needs a C++ compiler, or with `conda install -c conda-forge pybullet`."
)


class _MissingPyBullet:
    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_"):  # Introspection expects an AttributeError.
            require_pybullet("This simulation")
        raise AttributeError(name)


@contextmanager
def _discard_output(descriptor: int) -> Iterator[None]:
    """Discard what PyBullet prints from C to the file `descriptor`."""
    flush_streams = partial(ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush, None)
    flush_streams()
    original = os.dup(descriptor)
    devnull = os.open(os.devnull, os.O_WRONLY)
    os.dup2(devnull, descriptor)
    try:
        yield
    finally:
        flush_streams()
        os.dup2(original, descriptor)
        os.close(original)
        os.close(devnull)


# The import prints a build date, which every actor would repeat on the user's terminal.
try:
    with _discard_output(2):
        import pybullet
except ModuleNotFoundError:
    pybullet = _MissingPyBullet()
HAS_PYBULLET = not isinstance(pybullet, _MissingPyBullet)


def require_pybullet(feature: str) -> None:
    if not HAS_PYBULLET:
        raise InputError(f"{feature} needs PyBullet, which is not installed. {INSTALL_HINT}")


def open_window() -> int:
    """Return a GUI client's id. Without a display, PyBullet would terminate the process."""
    require_pybullet("A 3D window")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        raise InputError("A window needs a display, and DISPLAY is not set. Use --out FILE.mp4.")
    client = int(pybullet.connect(pybullet.GUI))
    pybullet.configureDebugVisualizer(pybullet.COV_ENABLE_GUI, 0, physicsClientId=client)
    return client


def disconnect_client(client: int) -> int:
    """Disconnect and return -1 to store instead: PyBullet reuses the id for the next client."""
    if client >= 0 and pybullet.isConnected(client):
        pybullet.disconnect(client)
    return -1


def set_time_step(client: int, seconds: float, substep_count: int) -> None:
    """Make each `stepSimulation` advance by `seconds`, in exactly `substep_count` substeps.

    Bullet takes `int(seconds / (seconds / substep_count))` substeps, which rounding can leave one
    short. A substep rounded to 36 bits makes both divisions exact, and errs by one part in 1e11.

    A motor may apply `force * seconds` of impulse in every substep, so its `force` must be its
    effort limit divided by `substep_count`.
    """
    mantissa, exponent = math.frexp(seconds / substep_count)
    substep_seconds = math.ldexp(round(mantissa * 2**36), exponent - 36)
    pybullet.setPhysicsEngineParameter(
        fixedTimeStep=substep_seconds * substep_count,
        numSubSteps=substep_count,
        physicsClientId=client,
    )


def use_direct_solver(client: int) -> None:
    """Solve constraints exactly, by Dantzig's method. It must precede the client's first body."""
    with _discard_output(1):  # PyBullet announces the change.
        pybullet.setPhysicsEngineParameter(
            constraintSolverType=pybullet.CONSTRAINT_SOLVER_LCP_DANTZIG, physicsClientId=client
        )


def create_static_box(
    client: int, center: Vector3, half_extents: Vector3, **contact_parameters: float
) -> int:
    shape = pybullet.createCollisionShape(
        pybullet.GEOM_BOX, halfExtents=half_extents, physicsClientId=client
    )
    body = pybullet.createMultiBody(
        0, shape, basePosition=center, useMaximalCoordinates=True, physicsClientId=client
    )
    pybullet.changeDynamics(body, -1, **contact_parameters, physicsClientId=client)
    return int(body)


def create_visual_body(
    client: int, color: tuple[float, ...], center: Vector3, **shape: object
) -> int:
    """Create a body without collisions: a sphere if `shape` has a radius, and otherwise a box."""
    geometry_type = pybullet.GEOM_SPHERE if "radius" in shape else pybullet.GEOM_BOX
    visual_shape = pybullet.createVisualShape(
        geometry_type, rgbaColor=(*color, 1), **shape, physicsClientId=client
    )
    return int(pybullet.createMultiBody(0, -1, visual_shape, center, physicsClientId=client))
