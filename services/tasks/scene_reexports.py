"""The scene API that `simyard.services` exports."""

from simyard.sims.scene.robot_file import SceneRobot as SceneRobot
from simyard.sims.scene.robot_file import load_scene_robot as load_scene_robot
from simyard.sims.scene.spec import ContactSensor as ContactSensor
from simyard.sims.scene.spec import SceneSpec as SceneSpec
from simyard.sims.scene.task import SceneModel as SceneModel
from simyard.sims.scene.task import SceneSettings as SceneSettings
from simyard.sims.scene.task import SceneTask as SceneTask
