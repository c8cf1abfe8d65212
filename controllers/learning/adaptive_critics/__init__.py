"""Adaptive critics (Prokhorov and Wunsch 1997)."""

from simyard.controllers.learning.common.algorithm import Algorithm

ALGORITHMS = {
    "hdp": Algorithm(
        summary="An adaptive critic that learns the state value",
        settings_path=f"{__name__}.settings:AdaptiveCriticSettings",
        learner_path=f"{__name__}.learner:AdaptiveCriticLearner",
        actor_path=f"{__name__}.actor:GaussianNoiseActor",
    ),
    "adhdp": Algorithm(
        summary="A model-free adaptive critic that learns the action value",
        settings_path=f"{__name__}.settings:ADHDPSettings",
        learner_path=f"{__name__}.learner:AdaptiveCriticLearner",
        actor_path=f"{__name__}.actor:GaussianNoiseActor",
    ),
    "dhp": Algorithm(
        summary="An adaptive critic that learns the value's gradient",
        settings_path=f"{__name__}.settings:DHPSettings",
        learner_path=f"{__name__}.learner:AdaptiveCriticLearner",
        actor_path=f"{__name__}.actor:GaussianNoiseActor",
    ),
    "gdhp": Algorithm(
        summary="An adaptive critic that learns the value and its gradient",
        settings_path=f"{__name__}.settings:GDHPSettings",
        learner_path=f"{__name__}.learner:AdaptiveCriticLearner",
        actor_path=f"{__name__}.actor:GaussianNoiseActor",
    ),
}
