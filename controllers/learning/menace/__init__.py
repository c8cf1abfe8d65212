"""MENACE, a count-based tabular learner for short games (Michie 1961)."""

from simyard.controllers.learning.common.algorithm import Algorithm

ALGORITHMS = {
    "menace": Algorithm(
        summary="Michie's MENACE, a count-based tabular policy for short games",
        settings_path=f"{__name__}.settings:MenaceSettings",
        learner_path=f"{__name__}.learner:MenaceLearner",
    ),
}
