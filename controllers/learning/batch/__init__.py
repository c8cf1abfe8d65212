"""Batch reinforcement learning: fitted Q-iteration and least-squares policy iteration."""

from simyard.controllers.learning.common.algorithm import Algorithm

ALGORITHMS = {
    "fitted-q": Algorithm(
        summary="Fitted Q-iteration on a batch of samples",
        settings_path=f"{__name__}.settings:FittedQSettings",
        learner_path=f"{__name__}.factory:make_fitted_q_learner",
    ),
    "lspi": Algorithm(
        summary="Least-squares policy iteration",
        settings_path=f"{__name__}.settings:LSPISettings",
        learner_path=f"{__name__}.learner:LSPILearner",
    ),
}
