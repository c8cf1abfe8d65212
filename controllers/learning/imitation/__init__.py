"""Imitation learning: DAgger, behavior cloning, and fine-tuning of a clone by reinforcement."""

from simyard.controllers.learning.common.algorithm import Algorithm

ALGORITHMS = {
    "dagger": Algorithm(
        summary="Imitates --teacher, which labels the states that the policy itself visits",
        settings_path=f"{__name__}.settings:DaggerSettings",
        learner_path=f"{__name__}.learner:DaggerLearner",
        actor_path=f"{__name__}.actor:DaggerActor",
    ),
    "bc": Algorithm(
        summary="Behavior cloning of --demos: a trajectory file or a Minari dataset",
        settings_path=f"{__name__}.settings:BCSettings",
        learner_path=f"{__name__}.learner:BCLearner",
    ),
}
