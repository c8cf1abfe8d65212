"""Robot files in a scene, with a fixed or a floating base, in both engines."""

from contextlib import closing
from pathlib import Path

import mujoco
import numpy as np
import pybullet_data
import pytest

from simyard.services import ContactSensor, InputError, SceneSpec, load_scene_robot
from simyard.sims.scene.mujoco_model import compile_model
from simyard.sims.scene.scene import make_scene

ENGINES = "mujoco", "pybullet"
FIRST = np.array([0])
# A box with a 1 kg weight at the end of a horizontal 0.5 m arm, and a slider that mimics the arm
CRANE = """<mujoco>
  <compiler angle="radian"/>
  <worldbody>
    <geom type="plane" size="1 1 1"/>
    <body name="cart" pos="1 2 3">
      <freejoint/>
      <geom type="box" size="0.6 0.6 0.1" mass="20"/>
      <body name="arm" pos="0 0 0.5">
        <joint name="hinge" axis="0 1 0" range="-0.6 0.6"/>
        <body name="weight" pos="0.5 0 0"><geom size="0.02" mass="1"/></body>
      </body>
      <body name="flag" pos="0 0.3 0.3" euler="0 0 1">
        <joint name="slider" type="slide" axis="1 0 0"/>
        <geom size="0.02" mass="0.1"/>
      </body>
    </body>
  </worldbody>
  <equality><joint joint1="slider" joint2="hinge" polycoef="0.05 0.2 0 0 0"/></equality>
  <actuator><position joint="hinge" kp="1" forcerange="-40 40"/></actuator>
</mujoco>"""


def load_crane(directory, text=CRANE, stiffness=50):
    path = directory / "crane.xml"
    path.write_text(text)
    return load_scene_robot(path, stiffness=stiffness, damping=4)


def settle_crane(robot, engine, target):
    spec = SceneSpec(
        robot.links,
        robot.servos,
        period=0.05,
        has_floating_base=True,
        contact_sensors=(ContactSensor(0), ContactSensor(robot.get_link_index("weight"))),
    )
    with closing(make_scene(spec, 1, engine)) as scene:
        scene.state.base_poses[0, 2] = 0.15
        scene.reset(FIRST)
        for _ in range(50):
            scene.step(FIRST, np.array([[target]]))
        return scene.state


@pytest.mark.parametrize("engine", ENGINES)
def test_floating_base_lands_and_servo_yields_to_the_load(tmp_path, engine):
    state = settle_crane(load_crane(tmp_path), engine, target=0.0)
    assert state.base_poses[0, :3] == pytest.approx([0, 0, 0.1], abs=0.005)
    assert state.contacts.tolist() == [[True, False]]
    # 50 q = 9.81 * 0.5 * cos(q)
    assert state.joint_positions[0, 0] == pytest.approx(0.0976, abs=0.003)


@pytest.mark.parametrize("engine", ENGINES)
def test_joint_limit_holds_against_the_load(tmp_path, engine):
    state = settle_crane(load_crane(tmp_path, stiffness=5), engine, target=0.5)
    assert state.joint_positions[0, 0] == pytest.approx(0.6, abs=0.02)


def test_mimic_joint_and_limits_are_read(tmp_path):
    robot = load_crane(tmp_path)
    (servo,) = robot.servos
    assert (servo.name, servo.low, servo.high, servo.max_effort) == ("hinge", -0.6, 0.6, 40)
    flag = robot.links[robot.get_link_index("flag")]
    assert flag.joint.ratio == pytest.approx(0.2)
    assert flag.inertial.center == pytest.approx([0.05 * np.cos(1), 0.3 + 0.05 * np.sin(1), 0.3])


def test_quadruped_matches_the_urdf_reader_of_mujoco():
    path = Path(pybullet_data.getDataPath(), "a1", "a1.urdf")
    robot = load_scene_robot(path, stiffness=50, damping=1)
    model = compile_model(SceneSpec(robot.links, robot.servos, period=0.01), ())
    reference = mujoco.MjModel.from_xml_path(str(path))
    data = mujoco.MjData(model)
    reference_data = mujoco.MjData(reference)
    angles = np.random.default_rng(0).uniform(-1, 1, 12)
    for index, link in enumerate(robot.links[1:]):
        servo_index = link.joint.servo_index
        data.joint(f"joint{index}").qpos = angles[servo_index]
        reference_data.joint(robot.servos[servo_index].name).qpos = angles[servo_index]
    mujoco.mj_kinematics(model, data)
    mujoco.mj_kinematics(reference, reference_data)
    assert len(robot.links) == 13
    for index, link in enumerate(robot.links[1:], 1):
        assert data.body(f"link{index}").xipos == pytest.approx(
            reference_data.body(link.name).xipos, abs=1e-6
        )
        assert link.inertial.mass == pytest.approx(reference.body(link.name).mass[0])


def test_ball_joint_is_rejected_by_name(tmp_path):
    wheel = '<body><joint name="socket" type="ball"/><geom size="0.02"/></body>'
    text = CRANE.replace('<body name="flag"', f'{wheel}<body name="flag"')
    with pytest.raises(InputError, match=r"crane\.xml.*'socket' is a ball joint"):
        load_crane(tmp_path, text)


def test_unknown_link_and_bad_gain_are_rejected(tmp_path):
    with pytest.raises(InputError, match="weight"):
        load_crane(tmp_path).get_link_index("wieght")
    with pytest.raises(InputError, match="stiffness"):
        load_crane(tmp_path, stiffness=0)
