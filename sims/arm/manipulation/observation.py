"""The observation of the manipulation tasks, and of a learned skill."""

from types import MappingProxyType

import numpy as np

from simyard.sims.arm.manipulation.features import Assignment, Features
from simyard.sims.arm.manipulation.plant import ManipulationPlant
from simyard.sims.common.arrays import Array
from simyard.sims.common.fields import ObservationLayout

UNITS = MappingProxyType(
    dict.fromkeys(("tool", "gap", "reach", "carry", "error", "headroom", "objects"), "m")
    | dict.fromkeys(("camera", "wrist_camera"), "RGB from 0 to 255")
    | {"goal_offset": "m"}
    | dict.fromkeys(("tool_velocity", "object_velocity"), "m/s")
    | dict.fromkeys(("tool_yaw", "yaw_error"), "rad")
    | dict.fromkeys(("tilt", "held", "fine", "direction", "stage", "mode"), "none")
    | {"push_offset": "none", "angles": "rad, or m if prismatic", "speeds": "rad/s, or m/s"}
)
ENCODER_FIELDS = "angles", "speeds", "gap", "tool", "tool_yaw"
"""The fields that follow from the joints' encoders alone, which `task.sensing=pixels` keeps."""


def make_layout(fields: dict[str, Array]) -> ObservationLayout:
    return ObservationLayout({name: rows[0].size for name, rows in fields.items()})


def compute_fields(
    plant: ManipulationPlant, assignment: Assignment, features: Features
) -> dict[str, Array]:
    """Return the fields by name, each with a row for each environment."""
    model = plant.model
    error = np.where(features.held[:, None], features.carry, features.reach)
    level_error = np.hypot(error[:, 0], error[:, 1])
    # Small errors matter most, and would be lost among the large ones without saturated copies.
    fine = np.column_stack([error, level_error, features.headroom]) / model.shape.width
    object_velocities = plant.scene.state.object_velocities
    return {
        "angles": plant.angles,
        "speeds": plant.speeds,
        "tool": plant.tool_poses[..., 3] - model.layout.center,
        "tool_velocity": plant.tool_velocities,
        "tool_yaw": features.tool_yaw,
        "tilt": plant.tool_poses[:, :2, 2],
        "gap": plant.finger_gaps,
        "held": features.held,
        "reach": features.reach,
        "carry": features.carry,
        "error": error,
        "yaw_error": features.yaw_error,
        "headroom": features.headroom,
        "fine": np.tanh(fine),
        "object_velocity": object_velocities[plant.all_indices, assignment.object_indices, :3],
    }


def compute_push_fields(plant: ManipulationPlant, features: Features) -> dict[str, Array]:
    """Return the push's direction, and the tool's offsets along it and across it."""
    distances = np.hypot(features.carry[:, 0], features.carry[:, 1])
    direction = features.carry[:, :2] / np.maximum(distances, 1e-9)[:, None]
    reach = features.reach[:, :2]
    along = (reach * direction).sum(axis=1)
    across = reach - along[:, None] * direction
    offsets = np.column_stack([across, np.hypot(*across.T), along, distances])
    return {"direction": direction, "push_offset": np.tanh(offsets / plant.model.shape.width)}
