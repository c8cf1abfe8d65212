"""Proximal policy optimization."""

from simyard.controllers.learning.common.algorithm import Algorithm

ALGORITHMS = {
    "ppo": Algorithm(
        summary="Proximal policy optimization, for Box, Discrete and MultiDiscrete actions",
        settings_path=f"{__name__}.settings:PPOSettings",
        learner_path=f"{__name__}.learner:PPOLearner",
        actor_path=f"{__name__}.actor:PPOActor",
    ),
}
