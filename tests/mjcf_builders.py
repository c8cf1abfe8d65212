"""MJCF text for an arm and for grippers, and the paths of published models."""

import pytest
from urdf_builders import SHARED_URDF_DIRECTORY

from simyard.sims.arm.library import load_robot

DEFAULTS = """
<default>
  <joint axis="0 1 0" range="-120 120" armature="0.05" damping="0.5"/>
  <geom type="capsule" size="0.03"/>
  <default class="finger"><geom type="box"/><joint armature="0" damping="0"/></default>
</default>"""
ARM_ACTUATORS = """
<actuator>
  <motor joint="pan" gear="40" ctrlrange="-2 2"/>
  <position joint="shoulder" kp="100" gear="2" forcerange="-60 70"/>
  <position joint="elbow" kp="100"/>
</actuator>"""
WEDGE_VERTICES = "0 0 0  .04 0 0  0 .03 0  0 0 .09"


def make_arm_mjcf(hand="", world="", extra=""):
    """Return an arm whose base is rotated, with a two-joint body and joints off body origins."""
    return f"""<mujoco>{DEFAULTS}
<worldbody>{world}
  <body name="base" pos="0.1 0.2 0" euler="0 0 20">
    <geom type="cylinder" size="0.06 0.05" pos="0 0 0.05"/>
    <body name="upper" pos="0 0 0.2">
      <joint name="pan" axis="0 0 1"/>
      <joint name="shoulder" pos="0.02 0 0" ref="30"/>
      <geom fromto="0 0 0 0 0 0.4"/>
      <frame pos="0 0 0.4" euler="0 10 0">
        <body name="fore">
          <joint name="elbow" axis="0 -1 0" pos="0 0 0.01" actuatorfrcrange="-45 45"/>
          <geom type="ellipsoid" size="0.03 0.02 0.15" pos="0 0 0.15"/>
          <site name="marker" pos="0.03 0 0.2"/>
          <body name="hand" pos="0 0 0.32">
            <joint name="roll" axis="0 0 1" limited="false" frictionloss="0.2"/>
            <geom type="cylinder" size="0.03 0.02" pos="0 0 0.02"/>
            <site name="attachment_site" pos="0 0 0.04" euler="0 0 90"/>{hand}
          </body>
        </body>
      </frame>
    </body>
  </body>
</worldbody>{ARM_ACTUATORS}{extra}
</mujoco>"""


def make_sliding_fingers(z=0.04):
    """Return two fingers that extend 6 cm from `z`. Their gap is 6 cm at joint positions of 0."""
    return "".join(
        f"""<body name="{name}" pos="0 {0.035 * sign} {z}" childclass="finger">
          <joint name="{name}" type="slide" axis="0 {-sign} 0" range="0 0.03"/>
          <geom size="0.01 0.005 0.03" pos="0 0 0.03"/>
        </body>"""
        for name, sign in (("left", 1), ("right", -1))
    )


def get_shared_mjcf(name):
    path = SHARED_URDF_DIRECTORY.with_name("mjcf") / name
    if not path.exists():
        pytest.skip(f"needs the shared data: {name}")
    return str(path)


def load_mjcf(directory, text, tool=None, gripper=None):
    (directory / "arm.xml").write_text(text)
    return load_robot(str(directory / "arm.xml"), tool, {}, gripper)
