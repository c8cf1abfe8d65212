"""TD(lambda) learning of afterstate values."""

from simyard.controllers.learning.common.algorithm import Algorithm

ALGORITHMS = {
    "afterstate": Algorithm(
        summary="TD(lambda) on afterstates, by self-play or for the average reward",
        settings_path=f"{__name__}.settings:AfterstateSettings",
        learner_path=f"{__name__}.learner:AfterstateLearner",
        actor_path=f"{__name__}.actor:AfterstateActor",
    ),
}
