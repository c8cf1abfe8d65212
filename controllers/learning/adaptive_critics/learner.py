"""HDP, ADHDP, DHP and GDHP, with all derivatives computed by JAX's automatic differentiation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from simyard.controllers.learning.adaptive_critics.settings import AdaptiveCriticSettings
from simyard.controllers.learning.common.experience import Experience
from simyard.controllers.learning.common.jax_learner import PendingUpdate
from simyard.controllers.learning.common.optimizers import Parameters
from simyard.controllers.learning.common.rollout_spec import RolloutSpec
from simyard.controllers.learning.common.running_stats import RunningMeanStd
from simyard.controllers.learning.off_policy.learner import (
    LearningRates,
    Normalization,
    OffPolicyLearner,
    OffPolicyState,
    StepMetrics,
)
from simyard.controllers.policies.network import Weights, init_weights

DynamicsFunction = Callable[[Array, Array], tuple[Array, Array]]
"""Maps states and actions to next states and rewards, all in the learner's normalized units."""
_CRITIC_OUTPUT_SCALE = 10.0  # In units of reward. It keeps the critic's weights small.
_NORMALIZER_FREEZE_PROGRESS = 0.25  # A fraction of the budget
_ACTOR_LEARNING_RATE_FACTOR = 0.3  # The critic must learn faster than the actor.


class AdaptiveCriticLearner(OffPolicyLearner):
    """Adaptive critics for the Bellman equation J(x) = r(x, u) + gamma J(f(x, u)), u = actor(x).

    HDP's critic learns J, DHP's learns dJ/dx, and GDHP's learns J and also matches its gradient.
    ADHDP's learns the right-hand side as a function of x and u, and so needs no model f. Each
    actor performs gradient ascent on the right-hand side.
    """

    metric_names = ("value_loss", "value", "model_loss")
    _settings: AdaptiveCriticSettings

    _is_normalizer_frozen = False

    def _compute_update(
        self, experience: Experience, update_index: int, progress: float
    ) -> PendingUpdate:
        self._is_normalizer_frozen = progress > _NORMALIZER_FREEZE_PROGRESS
        return super()._compute_update(experience, update_index, progress)

    def _merge_feature_stats(self, experience: Experience) -> RunningMeanStd:
        """Freeze the normalizer early, or it would change the actor's gain as learning ends."""
        return (
            self._state_and_stats[1]
            if self._is_normalizer_frozen
            else super()._merge_feature_stats(experience)
        )

    def get_policy_weights(self) -> Weights:
        log_std = np.full(
            self._rollout_spec.policy_spec.actions.action_dim, np.log(self._settings.noise)
        )
        return super().get_policy_weights() | {"log_std": log_std.astype(np.float32)}

    def _make_initial_state(
        self, rollout_spec: RolloutSpec, rng: np.random.Generator
    ) -> OffPolicyState:
        settings = self._settings
        hidden = self._settings.hidden
        observation_dim = rollout_spec.policy_spec.observations.size
        action_dim = rollout_spec.policy_spec.actions.action_dim
        actor: Any = init_weights("actor", (observation_dim, *hidden, action_dim), 0.01, rng)
        critic_input_size = observation_dim + (action_dim if settings.model == "none" else 0)
        shapes = {"critic": (critic_input_size, 1 if settings.learns_value else observation_dim)}
        if settings.model == "learned":
            shapes["model"] = observation_dim + action_dim, observation_dim + 1
        critic: dict[str, Any] = {}
        for name, (input_size, output_size) in shapes.items():
            critic |= init_weights(name, (input_size, *hidden, output_size), 0.01, rng)
            critic[f"{name}_terms"] = np.zeros(
                (input_size * (input_size + 3) // 2, output_size), np.float32
            )
        init_optimizers = jax.jit(lambda *networks: tuple(map(self._optimizer.init, networks)))
        return OffPolicyState(actor, critic, critic, np.float32(0), init_optimizers(actor, critic))

    def _sgd_step(
        self,
        state: OffPolicyState,
        batch: Any,
        noise: Any,
        learning_rates: LearningRates,
        normalization: Normalization,
    ) -> tuple[OffPolicyState, StepMetrics]:
        settings = self._settings
        x = batch.x
        actions = self._clip_actions(batch.action)
        model = self._make_dynamics_function(state.critic, normalization)

        def compute_backup(critic: Parameters, x: Array, u: Array) -> Array:
            """Return the right-hand side, or for DHP a surrogate with the same gradients."""
            if settings.model == "none":
                return self._apply_critic(critic, x, u)[:, 0]
            next_x, reward = model(x, u)
            next_value = self._apply_critic(critic, next_x)
            if not settings.learns_value:
                next_value = jax.lax.stop_gradient(next_value) * next_x
            return jnp.asarray(reward + batch.discount * next_value.sum(axis=1))

        def select_actions(actor: Parameters, x: Array) -> Array:
            return self._clip_actions(self._apply_network(actor, "actor", x))

        if settings.model == "none":
            next_value = compute_backup(
                state.target, batch.next_x, select_actions(state.actor, batch.next_x)
            )
            target = batch.reward + batch.discount * next_value
        else:
            target, target_gradients = _compute_value_and_gradient(
                lambda x: compute_backup(state.target, x, select_actions(state.actor, x)), x
            )

        def compute_critic_loss(critic: Parameters) -> tuple[Array, tuple[Array, Array]]:
            if not settings.learns_value:
                errors = self._apply_critic(critic, x) - target_gradients
            elif settings.model == "none":
                errors = self._apply_critic(critic, x, actions) - target[:, None]
            else:
                values, gradients = _compute_value_and_gradient(
                    lambda x: self._apply_critic(critic, x)[:, 0], x
                )
                errors = (values - target)[:, None]
                if settings.learns_gradient:
                    errors = jnp.hstack([errors, gradients - target_gradients])
            loss = jnp.mean(errors**2)
            model_loss = jnp.float32(0)
            if settings.model == "learned":
                next_x, reward = self._make_dynamics_function(critic, normalization)(x, actions)
                model_loss = jnp.mean((next_x - batch.next_x) ** 2) + jnp.mean(
                    (reward - batch.reward) ** 2
                )
            return loss + model_loss, (loss, model_loss)

        critic, critic_optimizer_state, (loss, model_loss) = self._apply_gradient_step(
            compute_critic_loss, state.critic, state.optimizer_state[1], learning_rates.critic
        )

        def compute_actor_loss(actor: Parameters) -> tuple[Array, None]:
            # Clipping uses a straight-through gradient; a quadratic penalty limits the violation.
            unclipped_actions = self._apply_network(actor, "actor", x)
            bound_violation = unclipped_actions - jax.lax.stop_gradient(
                self._clip_actions(unclipped_actions)
            )
            clipped_actions = unclipped_actions - jax.lax.stop_gradient(bound_violation)
            penalty = jnp.mean(bound_violation**2)
            return penalty - compute_backup(critic, x, clipped_actions).mean(), None

        actor, actor_optimizer_state, _ = self._apply_gradient_step(
            compute_actor_loss,
            state.actor,
            state.optimizer_state[0],
            _ACTOR_LEARNING_RATE_FACTOR * learning_rates.actor,
        )
        optimizer_state = actor_optimizer_state, critic_optimizer_state
        state = OffPolicyState(
            actor,
            critic,
            self._update_target_network(state.target, critic),
            state.reward_unit,
            optimizer_state,
        )
        value = target.mean() * settings.learns_value
        return state, dict(zip(self.metric_names, (loss, value, model_loss), strict=True))

    def _clip_actions(self, actions: Array) -> Array:
        distribution: Any = self._rollout_spec.policy_spec.actions
        low, high, center, half_range = distribution.scaling
        return jnp.clip(actions, (low - center) / half_range, (high - center) / half_range)

    def _apply_critic(self, critic: Parameters, *inputs: Array) -> Array:
        return _CRITIC_OUTPUT_SCALE * self._apply_network_with_quadratic(
            critic, "critic", jnp.hstack(inputs)
        )

    def _make_dynamics_function(
        self, critic: Parameters, normalization: Normalization
    ) -> DynamicsFunction:
        def step_learned_model(x: Array, u: Array) -> tuple[Array, Array]:
            outputs = self._apply_network_with_quadratic(critic, "model", jnp.hstack([x, u]))
            return x + outputs[:, 1:], outputs[:, 0]

        def step_task_model(x: Array, u: Array) -> tuple[Array, Array]:
            distribution: Any = self._rollout_spec.policy_spec.actions
            next_x, reward, _ = self._rollout_spec.model_provider.get_dynamics("").step(
                x / normalization.scale + normalization.mean,
                distribution.scaling[2] + distribution.scaling[3] * u,
                jnp,
            )
            next_x = (next_x - normalization.mean) * normalization.scale
            return next_x, reward / normalization.reward

        return step_task_model if self._settings.model == "given" else step_learned_model

    def _apply_network(self, weights: Parameters, name: str, x: Array) -> Array:
        return jnp.asarray(self._settings.get_network_spec().bind(weights, name).apply(jnp, x))

    def _apply_network_with_quadratic(self, weights: Parameters, name: str, x: Array) -> Array:
        """Add linear and quadratic terms to the network's output: exact near an equilibrium."""
        row_indices, column_indices = np.triu_indices(x.shape[1])
        terms = jnp.hstack([x, x[:, row_indices] * x[:, column_indices]])
        return self._apply_network(weights, name, x) + terms @ weights[f"{name}_terms"]


def _compute_value_and_gradient(
    function: Callable[[Array], Array], x: Array
) -> tuple[Array, Array]:
    """Return `function(x)` and the gradient of each row's output with respect to that row."""
    values, pullback = jax.vjp(function, x)
    return values, pullback(jnp.ones_like(values))[0]
