"""TD3 (Fujimoto, van Hoof and Meger 2018), as an algorithm of your own.

    cd examples && simyard train Pendulum-v1 --algo td3:TD3 --steps 20000

simyard supplies the rollout workers, the replay buffer, the normalizer and the checkpoints.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pydantic import Field

from simyard.services import OffPolicyAlgorithm, OffPolicyAlgorithmSettings, train


class TD3Settings(OffPolicyAlgorithmSettings):
    action_types = ("box",)

    exploration_noise: float = Field(0.2, ge=0)
    """The deviation of the noise on executed actions, where 1 is half their range."""
    target_noise: float = Field(0.2, ge=0)
    """The deviation of the noise that smooths the target's action."""
    noise_clip: float = Field(0.5, ge=0)
    """The largest magnitude of that noise."""
    policy_delay: int = Field(2, ge=1)
    """Critic updates for each update of the actor and the target networks."""


class TD3(OffPolicyAlgorithm):
    """Twin delayed deep deterministic policy gradient."""

    settings_class = TD3Settings

    def init_state(self, rng):
        actor = self.init_actor(rng)
        critic = self.init_critic(rng, self.action_dim, head_count=2)
        return {
            "actor": actor,
            "critic": critic,
            "target": {"actor": actor, "critic": critic},
            "optimizer": (self.init_optimizer(actor), self.init_optimizer(critic)),
            "step": 0,
        }

    def explore(self, outputs, noise, mask, weights):
        action = self.distribution.get_mode(outputs, mask)
        return np.clip(action + self.settings.exploration_noise * noise, -1, 1)

    def compute_action(self, actor, x):
        return jnp.tanh(self.apply_actor(actor, x)[:, : self.action_dim])

    def compute_target(self, target, batch, noise):
        """y = r + discount * min Q'(s', clip(pi'(s') + clip(sigma * noise)))"""
        noise_clip = self.settings.noise_clip
        noise = jnp.clip(self.settings.target_noise * noise, -noise_clip, noise_clip)
        next_action = jnp.clip(self.compute_action(target["actor"], batch.next_x) + noise, -1, 1)
        next_values = self.apply_critic(target["critic"], batch.next_x, next_action)
        return batch.reward + batch.discount * next_values.min(axis=0)

    def train_step(self, state, batch, key, learning_rate):
        actor_optimizer, critic_optimizer = state["optimizer"]
        noise = jax.random.normal(key, batch.action.shape)
        target_value = self.compute_target(state["target"], batch, noise)

        def compute_critic_loss(critic):
            return jnp.mean((self.apply_critic(critic, batch.x, batch.action) - target_value) ** 2)

        critic, critic_optimizer, critic_loss = self.minimize_loss(
            compute_critic_loss, state["critic"], critic_optimizer, learning_rate
        )

        def compute_actor_loss(actor):
            action = self.compute_action(actor, batch.x)
            return -self.apply_critic(critic, batch.x, action)[0].mean()

        def update_actor_and_target(actor, optimizer, target):
            actor, optimizer, _ = self.minimize_loss(
                compute_actor_loss, actor, optimizer, learning_rate
            )
            networks = {"actor": actor, "critic": critic}
            target = optax.incremental_update(networks, target, self.settings.target_rate)
            return actor, optimizer, target

        step = state["step"] + 1
        actor, actor_optimizer, target = jax.lax.cond(
            step % self.settings.policy_delay == 0,
            update_actor_and_target,
            lambda *unchanged: unchanged,
            *(state["actor"], actor_optimizer, state["target"]),
        )
        next_state = {
            "actor": actor,
            "critic": critic,
            "target": target,
            "optimizer": (actor_optimizer, critic_optimizer),
            "step": step,
        }
        return next_state, {"value_loss": critic_loss, "value": target_value.mean()}


if __name__ == "__main__":
    result = train("Pendulum-v1", algo=TD3, steps=20_000)
    print(f"Return: {result['eval']['metrics']['return']['mean']:.0f}")
