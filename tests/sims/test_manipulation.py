"""The manipulation tasks, their controllers and the scripted agent, with real physics."""

from contextlib import closing, contextmanager

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
import trimesh
from mjcf_builders import get_shared_mjcf, make_sliding_fingers

from simyard.controllers.agent import TaskContext
from simyard.controllers.low_level.manipulation.skills import SkillEncoding
from simyard.controllers.planners.arm.scripted import Scripted
from simyard.services import InputError, evaluate, play, train
from simyard.services.tasks.assembly import assemble_task
from simyard.services.tasks.registry import TASKS
from simyard.sims.arm.manipulation.objects import load_shape
from simyard.sims.arm.manipulation.skills import Skill

ENGINES = "mujoco", "pybullet"
CUBE_WIDTH = 0.04


@contextmanager
def open_envs(task, count=1, **settings):
    with closing(assemble_task(TASKS[task], settings).make_envs(count, autoreset=False)) as envs:
        envs.reset(seed=list(range(count)))
        yield envs


def run_scripted(envs, should_stop=lambda: False):
    """Return each environment's success when its episode ends, unless stopped before."""
    world = envs.world
    agent = Scripted(TaskContext(None, world.model, world.fields, envs.controller.command))
    successes = np.zeros(envs.num_envs, bool)
    is_active = np.ones(envs.num_envs, bool)
    while is_active.any() and not should_stop():
        *_, truncated, info = envs.step(agent.act(world.observe()))
        successes |= is_active & info["success"]
        is_active &= ~truncated
    return successes


def move_objects(envs, positions):
    """Put the unrotated objects at `positions`, and leave the arm as it is."""
    scene = envs.world.plant.scene
    scene.state.object_poses[..., :3] = positions
    scene.state.object_poses[..., 3:] = 1, 0, 0, 0
    scene.reset(np.arange(envs.num_envs))
    envs.world.update_features()


def get_idle_successes(envs):
    for _ in range(envs.world.episode_steps):
        *_, info = envs.step(np.zeros(envs.action_space.shape))
    return info["success"].tolist()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("arm-push", {}),
        ("arm-push", {"object_size": 0.09}),  # Wider than the gripper's opening
        ("arm-push", {"robot": "iiwa", "controller": "skills"}),
        ("arm-pick", {"object": "cylinder", "object_size_spread": 0.2, "mass_spread": 0.3}),
        ("arm-pick", {"controller": "joints"}),
        ("arm-pick", {"robot": "xarm6", "controller": "skills"}),
        ("arm-stack", {}),
        ("arm-stack", {"blocks": 4, "controller": "skills"}),
    ],
    ids=str,
)
def test_scripted_succeeds(task, settings, engine):
    with open_envs(task, 2, engine=engine, **settings) as envs:
        assert run_scripted(envs).all()


def test_scripted_performs_every_skill():
    with open_envs("arm-skills", 8) as envs:
        assert run_scripted(envs).all()


@pytest.mark.parametrize(
    "files",
    [
        {"robot": "trs_so_arm100/so_arm100.xml"},
        {"robot": "kinova_gen3/gen3.xml", "gripper": "robotiq_2f85/2f85.xml"},
    ],
    ids=["one jaw", "mounted linkage"],
)
def test_scripted_picks_with_other_grippers(files):
    with open_envs("arm-pick", 4, **{k: get_shared_mjcf(v) for k, v in files.items()}) as envs:
        assert run_scripted(envs).all()


def test_knuckles_clear_a_tall_object(tmp_path):
    trimesh.creation.box((0.035, 0.035, 0.08)).export(path := tmp_path / "box.stl")
    files = {"robot": "iiwa", "gripper": get_shared_mjcf("robotiq_2f85/2f85.xml"), "object": path}
    with open_envs("arm-pick", 2, **files) as envs:
        assert run_scripted(envs).all()


def test_scripted_pushes_with_a_flange_that_has_a_camera():
    with open_envs("arm-push", 4, robot=get_shared_mjcf("kinova_gen3/gen3.xml")) as envs:
        assert run_scripted(envs).all()


def test_object_fits_fingers_that_do_not_close_fully(tmp_path):
    fingers = make_sliding_fingers().replace('range="0 0.03"', 'range="-0.01 0.008"')
    palm = '<geom type="box" size="0.02 0.05 0.02" pos="0 0 0.02"/>'
    path = tmp_path / "gripper.xml"  # Its gap is from 44 to 80 mm.
    path.write_text(
        f"""<mujoco><default><default class="finger"><geom type="box"/></default></default>
        <worldbody><body name="palm">{palm}{fingers}</body></worldbody></mujoco>"""
    )
    with open_envs("arm-pick", 2, robot="iiwa", gripper=path) as envs:
        assert run_scripted(envs).all()
    with pytest.raises(InputError, match=r"0\.04 m wide, and the gripper closes only to 0\.044 m"):
        gymnasium.make("simyard/ArmPick-v0", robot="iiwa", gripper=path, object_size=0.04)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("mass", "friction", "is_lifted"),
    # Two pads with 20 N each lift at most 40 * friction / 9.81 kg, which is 2.4 kg at 0.6.
    [(0.5, 0.6, True), (3.0, 0.6, False), (0.064, 0.0, False)],
)
def test_only_friction_lifts_the_cube(engine, mass, friction, is_lifted):
    settings = {"object_mass": mass, "object_friction": friction, "episode_seconds": 1.5}
    with open_envs("arm-pick", engine=engine, **settings) as envs:
        envs.world.goals[:] = 0.5, 0, 0.2
        move_objects(envs, (0.5, 0, CUBE_WIDTH / 2))
        run_scripted(envs)
        assert (envs.world.plant.object_positions[0, 0, 2] > 0.1) == is_lifted


@pytest.mark.parametrize("engine", ENGINES)
def test_fingers_sink_less_than_a_millimeter(engine):
    with open_envs("arm-pick", 2, engine=engine, episode_seconds=1.5) as envs:
        run_scripted(envs)
        np.testing.assert_allclose(envs.world.plant.finger_gaps, CUBE_WIDTH, atol=0.002)


@pytest.mark.parametrize("engine", ENGINES)
def test_table_stops_the_arm(engine):
    with open_envs("arm-push", engine=engine, controller="joints") as envs:
        move_objects(envs, (2, 0, CUBE_WIDTH / 2))
        for _ in range(30):
            envs.step(np.array([[0, 0.3, 0, 0, 0, 0, 0]]))
        assert 0 < envs.world.plant.tool_poses[0, 2, 3] < 0.025


@pytest.mark.parametrize("task", ["arm-push", "arm-pick"])
def test_success_needs_the_goal_within_25_mm(task):
    with open_envs(task, 2, episode_seconds=0.1) as envs:
        envs.world.goals[:] = 0.6, 0, CUBE_WIDTH / 2
        move_objects(envs, envs.world.goals[:, None] + [[[0.024, 0, 0]], [[0, 0.026, 0]]])
        assert get_idle_successes(envs) == [True, False]


def test_success_needs_the_cube_at_rest():
    with open_envs("arm-pick", episode_seconds=0.1) as envs:
        envs.world.goals[:] = 0.7, 0.2, 0.2
        move_objects(envs, (0.7, 0.2, 0.25))  # It falls 5 cm in 0.1 s.
        assert get_idle_successes(envs) == [False]
        assert np.linalg.norm(envs.world.features.carry) < 0.01


def test_stack_needs_every_block_in_order():
    heights = [[0, 1, 2], [0, 2, 1], [0, 1, 0], [0, 1, 2]]
    offsets = [[0, 0.005, 0.015], [0, 0, 0], [0, 0, 0.041], [0, 0, 0.023]]
    positions = np.stack([np.add(offsets, 0.8), np.zeros((4, 3)), np.add(heights, 0.5) * 0.04], -1)
    with open_envs("arm-stack", 4, blocks=3, episode_seconds=0.1) as envs:
        move_objects(envs, positions)
        assert get_idle_successes(envs) == [True, False, False, False]


def test_stack_needs_every_block_under_1_cm_per_second():
    with open_envs("arm-stack", 3) as envs:
        world = envs.world
        move_objects(envs, [(0.8, 0, 0.02), (0.8, 0, 0.06)])
        velocities = world.plant.scene.state.object_velocities
        velocities[:, 1, 0] = 0.009, 0.011, 0
        velocities[2, 1, 4] = 0.55  # rad/s
        assert world.is_solved(world.features).tolist() == [True, False, False]


def test_stack_needs_the_block_released():
    with open_envs("arm-stack") as envs:
        world = envs.world
        run_scripted(envs, lambda: np.linalg.norm(world.features.carry) < 0.015)
        for _ in range(10):
            envs.step(np.array([[*(10 * world.features.carry[0]), 0, -1]]))
        assert np.linalg.norm(world.features.carry) < 0.003
        assert not world.is_solved(world.features)[0]
        assert run_scripted(envs)[0]


@pytest.mark.parametrize("controller", ["tool", "skills"])
def test_scripted_rebuilds_a_fallen_stack(controller):
    with open_envs("arm-stack", controller=controller, episode_seconds=5) as envs:
        world = envs.world
        run_scripted(envs, lambda: world.is_solved(world.features)[0])
        move_objects(envs, [(0.42, -0.15, 0.02), (0.6, 0.15, 0.02)])
        assert not world.is_solved(world.features)[0]
        assert run_scripted(envs)[0]


def test_panda_ranges_cover_maniskill():
    with open_envs("arm-pick", 200) as envs:
        world = envs.world
        assert (np.ptp(world.plant.object_positions[:, 0, :2], axis=0) > 0.28).all()
        assert world.goals[:, 2].min() == pytest.approx(CUBE_WIDTH / 2, abs=1e-3)
        assert world.goals[:, 2].max() > 0.3


def test_tool_follows_commanded_velocity():
    with open_envs("arm-pick") as envs:
        poses = envs.world.plant.tool_poses
        start = poses[0, :, 3].copy()
        for _ in range(10):
            envs.step(np.array([[0.2, -0.3, 0.1, 0, 1]]))
        expected = np.array([0.2, -0.3, 0.1]) * 0.7 * 0.5
        np.testing.assert_allclose(poses[0, :, 3] - start, expected, atol=0.012)
        assert poses[0, 2, 2] < -0.999


def test_skills_report_outcome_and_duration():
    with open_envs("arm-pick", controller="skills", episode_seconds=10) as envs:
        plant = envs.world.plant
        encoding = SkillEncoding(plant.model)

        def run_skill(skill, offset=(0, 0, 0)):
            command = encoding.encode(np.array([skill]), np.zeros(1), np.array([offset]))
            start_steps = plant.step_counts[0]
            *_, info = envs.step(command)
            assert info["skill_seconds"][0] == 0.05 * (plant.step_counts[0] - start_steps)
            assert info["skill_failed"][0] != info["skill_succeeded"][0]
            return info["skill_succeeded"][0]

        move_objects(envs, (0.5, 0, 0.02))
        assert not run_skill(Skill.PLACE)  # Nothing is held.
        assert run_skill(Skill.PICK)
        assert plant.object_positions[0, 0, 2] > 0.035
        x, y, _ = plant.object_positions[0, 0]  # Offsets are from where the object is.
        assert run_skill(Skill.PLACE, (0, 0.1, -0.1))
        np.testing.assert_allclose(plant.object_positions[0, 0], (x, y + 0.1, 0.02), atol=0.01)
        expected = plant.object_positions[0, 0] + (0.1, 0, 0)
        assert run_skill(Skill.PUSH, (0.1, 0, 0))
        np.testing.assert_allclose(plant.object_positions[0, 0], expected, atol=0.025)
        move_objects(envs, (1.5, 0, 0.02))
        assert not run_skill(Skill.PICK)  # It times out.


def test_video_of_skills_has_a_frame_for_each_period(tmp_path):
    settings = {"task": {"controller": "skills", "episode_seconds": 1}}
    path = play("arm-pick", "scripted", out=tmp_path / "a.mp4", episodes=1, settings=settings)
    assert imageio_ffmpeg.count_frames_and_secs(path)[0] == 21 + 10  # The last is held for 0.5 s.


def write_bar_mesh(path, extents=(0.07, 0.03, 0.04)):
    mesh = trimesh.creation.box(extents)
    mesh.apply_transform(trimesh.transformations.rotation_matrix(0.6, (0, 0, 1), (1, 2, 3)))
    mesh.export(path)
    return path


def test_mesh_is_centered_and_narrowest_along_y(tmp_path):
    shape = load_shape(str(write_bar_mesh(tmp_path / "bar.stl")))
    np.testing.assert_allclose(shape.extents, (0.07, 0.03, 0.04), atol=1e-3)
    assert shape.rest_height == pytest.approx(0.02, abs=1e-5)
    assert shape.volume == pytest.approx(0.07 * 0.03 * 0.04, rel=1e-3)
    assert shape.unit_inertia[2, 2] == pytest.approx((0.07**2 + 0.03**2) / 12, rel=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_scripted_picks_a_mesh(tmp_path, engine):
    path = write_bar_mesh(tmp_path / "bar.stl")
    with open_envs("arm-pick", 2, engine=engine, object=path) as envs:
        assert run_scripted(envs).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"robot": "iiwa"}, "iiwa cannot grasp.*task.gripper=FILE"),
        ({"object_size": 0.08}, "0.08 m wide, and the gripper opens to 0.0797 m"),
        ({"object": "sphere"}, "task.object"),
    ],
)
def test_impossible_pick_is_explained(settings, message):
    with pytest.raises(InputError, match=message):
        gymnasium.make("simyard/ArmPick-v0", **settings)


def test_planar_arm_cannot_push():
    with pytest.raises(InputError, match="cannot point its tool straight down"):
        gymnasium.make("simyard/ArmPush-v0", robot="two-link")


@pytest.mark.long
def test_run_keeps_its_mesh_and_learned_skills(tmp_path):
    arguments = {"workers": 0, "settings": {"eval_episodes": 2, "video": False}}
    train("arm-skills", out=tmp_path / "skills", **arguments)
    task = {"object": write_bar_mesh(tmp_path / "bar.stl"), "controller": tmp_path / "skills"}
    scripted = evaluate("arm-pick", "scripted", episodes=20, settings={"task": task})
    assert scripted["metrics"]["success"]["mean"] >= 0.8
    arguments["settings"]["task"] = task
    result = train("arm-pick", steps=1, envs=2, out=tmp_path / "run", **arguments)
    task["object"].unlink()
    assert evaluate("arm-pick", tmp_path / "run", episodes=2) == result["eval"]
