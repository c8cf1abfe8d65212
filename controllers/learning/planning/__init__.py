"""Dynamic programming solvers, exposed as learners and as agents."""

from simyard.controllers.learning.common.algorithm import Algorithm

ALGORITHMS = {
    "value-iteration": Algorithm(
        summary="Exact, for a finite model",
        settings_path=f"{__name__}.settings:ValueIterationSettings",
        learner_path=f"{__name__}.learner:PlanningLearner",
    ),
    "q-iteration": Algorithm(
        summary="Value iteration for which solve also reports the Q-values",
        settings_path=f"{__name__}.settings:QIterationSettings",
        learner_path=f"{__name__}.learner:PlanningLearner",
    ),
    "policy-iteration": Algorithm(
        summary="Exact, by a linear solve for each policy",
        settings_path=f"{__name__}.settings:PolicyIterationSettings",
        learner_path=f"{__name__}.learner:PlanningLearner",
    ),
    "modified-policy-iteration": Algorithm(
        summary="Exact, and the fastest",
        settings_path=f"{__name__}.settings:PlanningSettings",
        learner_path=f"{__name__}.learner:PlanningLearner",
    ),
    "fuzzy-q-iteration": Algorithm(
        summary="Q-iteration on a fuzzy partition of a continuous model",
        settings_path=f"{__name__}.settings:FuzzyQIterationSettings",
        learner_path=f"{__name__}.learner:PlanningLearner",
    ),
}
PREDICTION_ALGORITHMS = {
    "linear-solve": Algorithm(
        summary="An agent's exact values, by a linear solve",
        settings_path=f"{__name__}.settings:PolicyIterationSettings",
        learner_path=f"{__name__}.learner:PlanningLearner",
    ),
    "policy-evaluation": Algorithm(
        summary="An agent's exact values, by iterative policy evaluation",
        settings_path=f"{__name__}.settings:ValueIterationSettings",
        learner_path=f"{__name__}.learner:PlanningLearner",
    ),
}
