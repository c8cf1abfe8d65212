"""The locations of the built-in arms' files."""

from pathlib import Path

try:
    import pybullet_data
except ModuleNotFoundError:  # Then no source file exists under this directory.
    PYBULLET_DATA_DIRECTORY = Path(__file__).parent / "pybullet_data"
else:
    PYBULLET_DATA_DIRECTORY = Path(pybullet_data.getDataPath())


def get_derived_path(name: str) -> Path:
    """Return the path of the serialized `Robot` of the built-in arm `name`."""
    return Path(__file__).with_name(f"{name}.safetensors")


def resolve_data_path(path: str) -> Path:
    """Return the location of a robot's mesh. A built-in arm's is relative to PyBullet's data."""
    return PYBULLET_DATA_DIRECTORY / path
