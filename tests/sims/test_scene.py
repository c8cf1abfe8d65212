"""The scene API in both engines, against closed-form mechanics."""

from contextlib import closing

import numpy as np
import pytest

from simyard.sims.arm.geometry.meshes import ConvexPiece, make_primitive
from simyard.sims.physics.divergence import DivergenceError
from simyard.sims.scene.scene import make_scene
from simyard.sims.scene.spec import (
    GROUND,
    ContactSensor,
    Inertial,
    Joint,
    Link,
    SceneObject,
    SceneSpec,
    Servo,
)

pytestmark = pytest.mark.parametrize("engine", ["mujoco", "pybullet"])

GRAVITY = 9.81
WIDTH = 0.1
MAX_FORCE = 10.0
CUBE = make_primitive("box", (WIDTH,) * 3)


def make_pusher_scene(engine, count, piece=CUBE):
    """A box slides along x just above the ground, towards an object at x = 0.11."""
    inertial = Inertial(1.0, np.zeros(3), np.eye(3))
    slider = Joint(0, np.array([1.0, 0, 0]), np.zeros(3), is_prismatic=True, servo_index=0)
    paddle = ConvexPiece(CUBE.points * (1, 2, 0.2) + (0, 0, 0.02))
    spec = SceneSpec(
        links=[Link("base", inertial, []), Link("paddle", inertial, [paddle], slider)],
        servos=[Servo("x", -1, 1, stiffness=500, damping=50, max_effort=MAX_FORCE)],
        period=0.05,
        objects=(SceneObject([piece], 1.0, np.eye(3) * WIDTH**2 / 6, friction=0.5),),
        contact_sensors=(ContactSensor(1, 0), ContactSensor(1, GROUND)),
        compensates_gravity=True,
        size_scales=(1.0, 0.5),
    )
    scene = make_scene(spec, count, engine)
    scene.state.object_poses[:, 0, :3] = 0.11, 0, WIDTH / 2
    return closing(scene)


def run_scene(scene, target, step_count, indices=None):
    indices = np.arange(len(scene.state.contacts)) if indices is None else np.array(indices)
    scene.reset(indices)
    for _ in range(step_count):
        scene.step(indices, np.full((len(indices), 1), target))


def test_object_falls_freely(engine):
    with make_pusher_scene(engine, 1) as scene:
        scene.state.object_poses[0, 0, 2] = 5
        run_scene(scene, 0.0, 10)
        assert scene.state.object_velocities[0, 0, 2] == pytest.approx(-GRAVITY * 0.5)
        assert scene.state.object_poses[0, 0, 2] == pytest.approx(5 - GRAVITY / 8, abs=0.03)


def test_object_slides_only_if_effort_limit_exceeds_friction(engine):
    with make_pusher_scene(engine, 3) as scene:
        # The friction forces are 0.49, 1.47 and 1.47 times MAX_FORCE.
        scene.parameters.object_masses[:, 0] = 1, 3, 1.5
        scene.parameters.object_frictions[:, 0] = 0.5, 0.5, 1
        run_scene(scene, 0.3, 24)
        np.testing.assert_allclose(scene.state.object_poses[:, 0, 0], [0.4, 0.11, 0.11], atol=0.02)
        assert scene.state.contacts[1].tolist() == [True, False]


def test_each_simulation_has_its_own_mesh_size(engine):
    with make_pusher_scene(engine, 2, make_primitive("cylinder", (WIDTH / 2, WIDTH))) as scene:
        scene.parameters.size_indices[:, 0] = 1, 0
        run_scene(scene, 0.0, 10)
        np.testing.assert_allclose(scene.state.object_poses[:, 0, 2], [0.025, 0.05], atol=5e-4)
        assert not scene.state.contacts.any()


def test_simulation_is_independent_of_batch_and_history(engine):
    pose = 0.12, 0.05, 0.04, np.cos(0.2), 0, 0, np.sin(0.2)
    with make_pusher_scene(engine, 1) as single, make_pusher_scene(engine, 3) as batch:
        run_scene(batch, 0.2, 5)
        for scene in (single, batch):
            scene.state.object_poses[-1, 0] = pose
            scene.state.joint_positions[-1] = 0
            scene.parameters.size_indices[-1] = 1
            scene.parameters.object_masses[-1] = 0.3
        unstepped_pose = batch.state.object_poses[1].copy()
        run_scene(single, 0.3, 8)
        run_scene(batch, 0.3, 8, indices=[0, 2])
        np.testing.assert_equal([rows[2] for rows in batch.state], [x[0] for x in single.state])
        np.testing.assert_equal(batch.state.object_poses[1], unstepped_pose)


def test_divergence_names_the_simulation(engine):
    with make_pusher_scene(engine, 3) as scene:
        scene.state.object_poses[2, 0, 0] = np.nan
        with pytest.raises(DivergenceError) as raised:
            run_scene(scene, 0.0, 1)
        assert raised.value.index == 2
