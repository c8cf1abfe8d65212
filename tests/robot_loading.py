"""Load a robot from URDF text."""

from simyard.sims.arm.library import load_robot


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load_urdf(directory, text, name="arm.urdf", **xacro_args):
    return load_robot(str(write_file(directory / name, text)), None, xacro_args)
