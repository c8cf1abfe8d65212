"""Builders for URDF text, and one example of each kind of arm that users load."""

from pathlib import Path

import pytest

SHARED_URDF_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "urdf"
LIMIT_TEMPLATE = '<limit lower="-2.2" upper="2.2" effort="{effort}" velocity="2"/>'


def get_shared_urdf(name):
    if not (SHARED_URDF_DIRECTORY / name).exists():
        pytest.skip(f"needs the shared data: {name}")
    return str(SHARED_URDF_DIRECTORY / name)


def make_link(name, length=0.0, mass=0.0, mesh=None):
    """Return a <link> that is a rod along z."""
    origin = f'<origin xyz="0 0 {length / 2}"/>'
    transverse_moment = mass * length**2 / 12
    axial_moment = mass * length**2 / 100
    inertia = f'<inertia ixx="{transverse_moment}" iyy="{transverse_moment}" izz="{axial_moment}"/>'
    inertial = f'<inertial>{origin}<mass value="{mass}"/>{inertia}</inertial>'
    shape = (
        f'<mesh filename="{mesh}"/>'
        if mesh
        else f'<box size="{length / 8} {length / 8} {length}"/>'
    )
    collision = f"<collision>{origin}<geometry>{shape}</geometry></collision>"
    content = (inertial if mass > 0 else "") + (collision if length > 0 else "")
    return f'<link name="{name}">{content}</link>'


def make_joint(name, parent, child, xyz="0 0 0", axis="0 1 0", kind="revolute", extra_xml=""):
    links = f'<parent link="{parent}"/><child link="{child}"/>'
    frame = f'<origin xyz="{xyz}"/><axis xyz="{axis}"/>'
    return f'<joint name="{name}" type="{kind}">{links}{frame}{extra_xml}</joint>'


def make_urdf(*elements):
    return '<?xml version="1.0"?>\n<robot name="made">\n' + "\n".join(elements) + "\n</robot>\n"


def make_arm_urdf(scale=1.0, limit=LIMIT_TEMPLATE, has_mass=True, mesh=None, extra=()):
    """Return an arm with pan, shoulder, elbow and wrist joints, and a reach of 0.9 * `scale` m."""
    names = ["base", "turret", "upper", "fore", "hand"]
    lengths = [scale * x for x in (0.1, 0.2, 0.4, 0.35, 0.15)]
    limit = limit.format(effort=200 * scale**4)
    elements = [
        make_link(name, length, 8 * length * scale**2 * has_mass, mesh if name == "upper" else None)
        for name, length in zip(names, lengths, strict=True)
    ]
    for k, name in enumerate(["pan", "shoulder", "elbow", "wrist"]):
        axis = "0 1 0" if k else "0 0 1"
        elements.append(
            make_joint(name, names[k], names[k + 1], f"0 0 {lengths[k]}", axis, extra_xml=limit)
        )
    return make_urdf(*elements, *extra)


FINGER_LIMIT = '<limit lower="0" upper="0.04" effort="20" velocity="0.2"/>'
GRIPPER_ELEMENTS = (
    make_link("left", 0.04, 0.02),
    make_link("right", 0.04, 0.02),
    make_link("camera", 0.02, 0.05),
    make_link("tcp"),
    make_joint("a", "hand", "left", "0 0.01 0.15", kind="prismatic", extra_xml=FINGER_LIMIT),
    make_joint(
        "b",
        "hand",
        "right",
        "0 -0.01 0.15",
        "0 -1 0",
        "prismatic",
        FINGER_LIMIT + '<mimic joint="a"/>',
    ),
    make_joint("mount", "hand", "camera", "0.04 0 0.05", kind="fixed"),
    make_joint("to_tcp", "hand", "tcp", "0 0 0.18", kind="fixed"),
    '<transmission name="t"><joint name="pan"/></transmission>',
)
MIMIC_WRIST_URDF = make_arm_urdf().replace(
    '<child link="hand"/>',
    '<child link="hand"/><mimic joint="elbow" multiplier="-0.5" offset="0.3"/>',
)
SCARA_URDF = make_urdf(
    make_link("world"),
    make_link("column", 0.5, 5),
    make_link("inner", 0.05, 2),
    make_link("outer", 0.04, 1),
    make_link("quill", 0.1, 0.5),
    make_joint("bolt", "world", "column", "0.5 0.2 0", kind="fixed"),
    make_joint(
        "one", "column", "inner", "0 0 0.5", "0 0 1", extra_xml=LIMIT_TEMPLATE.format(effort=40)
    ),
    make_joint(
        "two", "inner", "outer", "0.35 0 0", "0 0 1", extra_xml=LIMIT_TEMPLATE.format(effort=20)
    ),
    make_joint(
        "down",
        "outer",
        "quill",
        "0.3 0 -0.15",
        "0 0 -1",
        "prismatic",
        '<limit lower="0" upper="0.25" effort="60" velocity="0.6"/>',
    ),
)
ARM_URDFS = {
    "desk": make_arm_urdf(0.33),
    "industrial": make_arm_urdf(2.2),
    "gripper": make_arm_urdf(extra=GRIPPER_ELEMENTS),
    "no inertials": make_arm_urdf(has_mass=False),
    "no efforts": make_arm_urdf(limit='<limit lower="-2.2" upper="2.2" effort="0" velocity="0"/>'),
    "continuous": make_arm_urdf()
    .replace('"pan" type="revolute"', '"pan" type="continuous"')
    .replace(LIMIT_TEMPLATE.format(effort=200.0), "", 1),
    "ranges without zero": make_arm_urdf().replace(
        'lower="-2.2" upper="2.2"', 'lower="0.2" upper="2.4"', 3
    ),
    "absent mesh": make_arm_urdf(mesh="package://gone/upper.stl"),
    "mimic": MIMIC_WRIST_URDF,
    "scara": SCARA_URDF,
}
