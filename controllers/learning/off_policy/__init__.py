"""Off-policy learners with a replay buffer: SAC and double DQN."""

from simyard.controllers.learning.common.algorithm import Algorithm

ALGORITHMS = {
    "sac": Algorithm(
        summary=(
            "Soft actor-critic with replay, n-step returns and hindsight, for bounded Box actions"
        ),
        settings_path=f"{__name__}.settings:SACSettings",
        learner_path=f"{__name__}.sac:SACLearner",
        actor_path=f"{__name__}.actors:SACActor",
    ),
    "dqn": Algorithm(
        summary="Double DQN with replay, n-step returns and hindsight. It discretizes a Box action",
        settings_path=f"{__name__}.settings:DQNSettings",
        learner_path=f"{__name__}.dqn:DQNLearner",
        actor_path=f"{__name__}.actors:DQNActor",
    ),
}
