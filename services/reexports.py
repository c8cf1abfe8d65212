"""The lower layers' public names. lazy_loader exports only from modules of this package."""

from simyard.controllers.agent import Planner as Planner
from simyard.controllers.controller import Controller as Controller
from simyard.controllers.dynamic_programming.settings import gamma_for as gamma_for
from simyard.controllers.policies.encoders import Network as Network
from simyard.sims.common.errors import InputError as InputError
from simyard.sims.common.errors import RunError as RunError
from simyard.sims.presets import Preset as Preset
from simyard.sims.presets import make_preset as make_preset
from simyard.sims.world import Outcome as Outcome
from simyard.sims.world import TaskSettings as TaskSettings
from simyard.sims.world import World as World
