"""A custom low-level controller, driven by the built-in planner."""

import numpy as np

from simyard.services import Controller, evaluate


class SpeedLoop(Controller):
    """Applies computed torques that halve each joint's velocity error at every substep."""

    command = "joint speeds"  # Fractions of the cruise velocities, as `ik` outputs them

    def __init__(self, plant):
        super().__init__(plant)
        self.command_space = plant.action_space

    def carry_out(self, commands):
        model = self.plant.model
        dt = model.period / 10
        for _ in range(10):
            angles, speeds = self.plant.joints
            inertia, bias = model.dynamics(angles, speeds)
            accelerations = 0.5 * (commands * model.robot.tuning.cruise - speeds) / dt
            self.plant.apply_torques(np.einsum("nij,nj->ni", inertia, accelerations) + bias, dt)


if __name__ == "__main__":
    result = evaluate("arm-reach", "ik", episodes=40, settings={"task.controller": SpeedLoop})
    print("success:", result["metrics"]["success"]["mean"])
