"""The settings of the stages that precede a network's `hidden` layers."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from simyard.controllers.policies.keypoints import MAX_KEYPOINTS
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.errors import InputError
from simyard.sims.common.settings import Settings

NETWORK_KEYS = ("encoder", "keypoints", "memory", "memory_size", "network")


class NetworkSettings(Settings):
    """For an algorithm whose learner uses `PolicySpec.architecture`."""

    encoder: Literal["conv", "keypoints", "none"] = "conv"
    """For images: conv is convolutional; keypoints locates learned colors; none flattens them."""
    keypoints: int = Field(2, ge=1, le=MAX_KEYPOINTS)
    """The number of colors that the keypoints encoder locates in each frame."""
    memory: Literal["none", "gru"] = "none"
    """gru gives the policy a recurrent state, which resets with each episode."""
    memory_size: int = Field(64, ge=1, le=1024)
    """The width of the recurrent state."""
    network: str | None = None
    """A `Network` subclass as module:Class, which replaces the encoder."""

    def apply_network_settings(self, policy_spec: PolicySpec) -> PolicySpec:
        if self.memory != "none" and not isinstance(self, RecurrentSettings):
            raise InputError(
                f"This algorithm cannot train algo.memory={self.memory}. Valid choices of --algo: "
                "ppo, sac, dagger, bc. Or set task.history, which stacks past observations."
            )
        return replace(
            policy_spec,
            observations=policy_spec.observations.select_encoder(self.encoder != "none"),
            keypoint_count=self.keypoints if self.encoder == "keypoints" else 0,
            memory_size=0 if self.memory == "none" else self.memory_size,
            network_name=self.network,
        )


class RecurrentSettings(NetworkSettings):
    """For an algorithm whose learner can also train the recurrent cell."""

    sequence_length: int = Field(32, ge=1, le=4096)
    """With memory: the steps through which a gradient flows back, at most."""

    def get_unused_memory_keys(self) -> tuple[str, ...]:
        return ("memory_size", "sequence_length") if self.memory == "none" else ()
