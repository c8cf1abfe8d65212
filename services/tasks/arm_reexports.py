"""The arm tasks that `simyard.services` exports, for users to subclass."""

from simyard.sims.arm.manipulation.task import ArmPick as ArmPick
from simyard.sims.arm.manipulation.task import ArmPush as ArmPush
from simyard.sims.arm.manipulation.task import ArmStack as ArmStack
from simyard.sims.arm.reach.task import ArmReach as ArmReach
