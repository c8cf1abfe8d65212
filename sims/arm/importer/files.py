"""Read a robot file as XML, and resolve the packages and meshes that it references, without ROS."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.common.storage import read_text

MAX_FILE_BYTES = 20 * 2**20
_MAX_ANCESTOR_COUNT = 6  # Parent directories of the file that are searched for a package
_IGNORE_MARKERS = {"CATKIN_IGNORE", "COLCON_IGNORE", "AMENT_IGNORE"}


def read_xml(path: Path, xacro_args: Mapping[str, Any]) -> ElementTree.Element:
    """Return the file's root element, after xacro expansion."""
    text = read_text(path, "file", MAX_FILE_BYTES).lstrip()
    # ROS and MuJoCo accept `--` in a comment, which XML forbids. Line numbers are preserved.
    text = re.sub(r"(?s)<!--.*?(-->|\Z)", lambda match: "\n" * match[0].count("\n"), text)
    try:
        root = ElementTree.fromstring(text)
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"it is not valid XML: {error}.") from None
    if any("xacro" in element.tag for element in root.iter()) or path.suffix.lower() == ".xacro":
        return ElementTree.fromstring(
            _expand_xacro(path, _get_name_defaults(root) | {**xacro_args})
        )
    if xacro_args:
        raise InputError(
            "it is not a xacro file, so it takes no arguments. Give task.xacro_args={}."
        )
    return root


def find_mesh(name: str, urdf_path: Path) -> Path | None:
    """Return the file that the `filename` attribute `name` refers to, or None if not found."""
    scheme, _, location = name.replace("\\", "/").strip().rpartition("://")
    ancestors = urdf_path.parents[:3]
    candidates: Iterable[Path] = [
        directory / variant for variant in (location, unquote(location)) for directory in ancestors
    ]
    if scheme in ("package", "model"):
        package, _, relative_path = location.partition("/")
        candidates = (
            directory / relative_path for directory in _find_package_directories(package, urdf_path)
        )
    return next((candidate for candidate in candidates if os.path.isfile(candidate)), None)  # noqa: PTH113


def _find_package_directories(name: str, urdf_path: Path) -> Iterator[Path]:
    """Yield the directories that may be the package `name`, the most likely first."""
    ancestors = urdf_path.parents[:_MAX_ANCESTOR_COUNT]
    roots = [Path(entry) for entry in _get_env_paths("ROS_PACKAGE_PATH")]
    ament_directories = [Path(prefix, "share") for prefix in _get_env_paths("AMENT_PREFIX_PATH")]
    for candidate in (*ancestors, *roots, *ament_directories):
        if candidate.name == name or _read_package_name(candidate) == name:
            yield candidate
        if os.path.isdir(candidate / name):  # noqa: PTH112
            yield candidate / name
    for root in (*(directory for directory in ancestors if directory.name == "src"), *roots):
        yield from _search_packages(name, root)
    # An unpacked archive has a suffix, as in `NAME-main` or `NAME (1)`.
    for directory in ancestors:
        has_suffix = re.match(rf"{re.escape(name)}[- .]", directory.name)
        if has_suffix and not _read_package_name(directory):
            yield directory


def _search_packages(name: str, root: Path) -> Iterator[Path]:
    """Search below `root` as ROS does: to any depth, but not inside another package."""
    visited = set()
    for directory, subdirectories, filenames in root.walk(follow_symlinks=True):
        target = directory.resolve()
        if target in visited or _IGNORE_MARKERS.intersection(filenames):
            subdirectories.clear()
            continue
        visited.add(target)
        package_name = _read_package_name(directory)
        if (package_name or directory.name) == name:
            yield directory
        is_leaf = package_name is not None
        subdirectories[:] = (
            [] if is_leaf else sorted(child for child in subdirectories if child[0] != ".")
        )


def _read_package_name(directory: Path) -> str | None:
    try:
        manifest = ElementTree.fromstring((directory / "package.xml").read_bytes().lstrip())
    except OSError, ValueError, ElementTree.ParseError:
        return None
    return manifest.findtext("name", "").strip() or None


def _get_name_defaults(root: ElementTree.Element) -> dict[str, str]:
    """Return the defaults of the arguments in <robot name="$(arg name)">.

    xacro expands that attribute before it reads the <xacro:arg> elements that declare them.
    """
    names = re.findall(r"\$\(arg\s+(\w+)\s*\)", root.get("name", ""))
    return {
        element.attrib["name"]: element.attrib["default"]
        for element in root.findall("{*}arg[@default]")
        if element.get("name") in names
    }


def _get_env_paths(variable: str) -> list[str]:
    return [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _expand_xacro(path: Path, arguments: Mapping[str, Any]) -> str:
    import xacro
    from xacro import substitution_args

    def find_package(name: str) -> str:
        for directory in _find_package_directories(name, path):
            return str(directory)
        raise LookupError(
            f"the package {name!r} is not in a parent directory of the file, or on ROS_PACKAGE_PATH"
        )

    mappings = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in arguments.items()}
    # xacro resolves `$(find PACKAGE)` only through an installed ROS, so the resolver is patched.
    original_find = substitution_args._eval_find
    substitution_args._eval_find = substitution_args._eval_dict["find"] = find_package
    try:
        expanded = str(xacro.process_file(str(path), mappings=mappings).toxml())
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".")
        hint = ""
        if undefined := re.search(r"Undefined substitution argument (\w+)", reason):
            hint = f' Add {undefined[1]}="VALUE" to task.xacro_args={{...}}.'
        raise InputError(f"xacro could not expand it: {reason}.{hint}") from None
    finally:
        substitution_args._eval_find = substitution_args._eval_dict["find"] = original_find
    # xacro silently ignores unused arguments. It has added the declared ones to `mappings`.
    sources = b"".join(Path(filename).read_bytes() for filename in (path, *xacro.all_includes))
    for name in arguments:
        if not re.search(rf"\b{re.escape(name)}\b".encode(), sources):
            raise make_unknown_name_error(
                "xacro argument", name, (key for key in mappings if key != name)
            )
    return expanded
