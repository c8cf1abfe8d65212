"""Choosing fitted Q-iteration's learner, so that only a network approximator imports JAX."""

from simyard.controllers.learning.batch.learner import BatchLearner, FittedQLearner
from simyard.controllers.learning.batch.settings import FittedQSettings
from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.rollout_spec import RolloutSpec


def make_fitted_q_learner(
    settings: FittedQSettings, rollout_spec: RolloutSpec, communicator: Communicator
) -> BatchLearner:
    if settings.approximator != "network":
        return FittedQLearner(settings, rollout_spec, communicator)
    from simyard.controllers.learning.batch.neural_fitted_q import NeuralFittedQLearner

    return NeuralFittedQLearner(settings, rollout_spec, communicator)
