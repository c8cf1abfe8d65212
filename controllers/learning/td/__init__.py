"""Tabular and linear temporal-difference and Monte Carlo methods, compiled with Numba."""

from simyard.controllers.learning.common.algorithm import Algorithm

ALGORITHMS = {
    "q-learning": Algorithm(
        summary="Off-policy TD control, with traces, n-step returns or replay",
        settings_path=f"{__name__}.settings:QLearningSettings",
        learner_path=f"{__name__}.learner:TDLearner",
    ),
    "sarsa": Algorithm(
        summary="On-policy TD control, with traces, n-step returns or replay",
        settings_path=f"{__name__}.settings:SarsaSettings",
        learner_path=f"{__name__}.learner:TDLearner",
    ),
    "actor-critic": Algorithm(
        summary="A softmax actor and a TD critic",
        settings_path=f"{__name__}.settings:ActorCriticSettings",
        learner_path=f"{__name__}.learner:TDLearner",
    ),
    "monte-carlo": Algorithm(
        summary="Every-visit, on-policy Monte Carlo control",
        settings_path=f"{__name__}.settings:MonteCarloSettings",
        learner_path=f"{__name__}.learner:TDLearner",
    ),
}
PREDICTION_ALGORITHMS = {
    "td": Algorithm(
        summary="An agent's estimated values, by TD(0), n-step TD or TD(lambda)",
        settings_path=f"{__name__}.settings:PredictionSettings",
        learner_path=f"{__name__}.learner:TDLearner",
    ),
    "monte-carlo": Algorithm(
        summary="An agent's estimated values, from whole episodes",
        settings_path=f"{__name__}.settings:MonteCarloPredictionSettings",
        learner_path=f"{__name__}.learner:TDLearner",
    ),
}
