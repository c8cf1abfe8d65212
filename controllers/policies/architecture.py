"""The networks of a `PolicySpec`: an optional encoder, an optional recurrent cell, and an MLP.

Each forward pass takes an array namespace `xp`, and so serves acting, learning and export:

    architecture = policy_spec.architecture
    actor = architecture.init_actor(0.01, rng)
    outputs = architecture.apply_head(xp, actor, architecture.encode(xp, actor, x))

`x` holds normalized features, as an `ImageInputs` if the observation has images.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from simyard.controllers.policies.encoders import ConvNetwork, Network
from simyard.controllers.policies.keypoints import KeypointNetwork
from simyard.controllers.policies.network import Weights, init_weights
from simyard.controllers.policies.observation_spec import LeafSpec
from simyard.controllers.policies.recurrent import INPUT_WEIGHT_KEY, GruCell, init_gru_weights
from simyard.sims.common.errors import InputError

if TYPE_CHECKING:
    from simyard.controllers.policies.policy import PolicySpec


class ImageInputs(NamedTuple):
    features: Any
    images: tuple[Any, ...]
    """The arrays of `ObservationSpec.image_leaves`, as the environment gave them."""


def join_inputs(features: Any, images: Sequence[Any]) -> Any:
    return ImageInputs(features, tuple(images)) if images else features


def split_inputs(x: Any) -> ImageInputs:
    return x if isinstance(x, ImageInputs) else ImageInputs(x, ())


class Encoder:
    """A `Network` whose weights have the keys `name/encoder/...`, or without one the identity."""

    def __init__(
        self,
        name: str,
        feature_count: int,
        leaves: Sequence[LeafSpec],
        network_class: type[Network] | None = None,
        keypoint_count: int = 0,
    ) -> None:
        self._prefix = f"{name}/encoder/"
        self._feature_count = feature_count
        self._images = [leaf.image for leaf in leaves if leaf.image]
        self.network: Network | None = None
        if keypoint_count and leaves and not network_class:
            self.network = KeypointNetwork(feature_count, self._images, keypoint_count)
        elif network_class or leaves:
            self.network = (network_class or ConvNetwork)(feature_count, self._images)

    @cached_property
    def output_size(self) -> int:
        features = np.zeros((2, self._feature_count), np.float32)
        images = [np.zeros((2, *image.shape), np.float32) for image in self._images]
        outputs = self.apply(np, self.init_weights(np.random.default_rng(0)), features, images)
        return int(outputs.shape[1])

    def init_weights(self, rng: np.random.Generator) -> Weights:
        weights = self.network.init_weights(rng) if self.network else {}
        return {self._prefix + key: np.asarray(x, np.float32) for key, x in weights.items()}

    def check_weights(self, weights: Mapping[str, Any]) -> None:
        """Raise `InputError` unless `weights` were trained for this encoder's current code."""
        expected = {key: x.shape for key, x in self.init_weights(np.random.default_rng(0)).items()}
        actual = {key: x.shape for key, x in weights.items() if key.startswith(self._prefix)}
        if changed := sorted({key for key, _ in expected.items() ^ actual.items()}):
            raise InputError(
                f"The stored weights do not fit {type(self.network).__name__}.init_weights: "
                f"{changed[0].removeprefix(self._prefix)!r} has the shape "
                f"{actual.get(changed[0])}, not {expected.get(changed[0])}."
            )

    def apply(
        self, xp: Any, weights: Mapping[str, Any], features: Any, images: Sequence[Any]
    ) -> Any:
        """The inputs may have any number of batch axes."""
        if not self.network:
            return features
        batch_shape = features.shape[:-1]
        if len(batch_shape) > 1:
            features = xp.reshape(features, (int(np.prod(batch_shape)), self._feature_count))
        own_weights = {
            key.removeprefix(self._prefix): array
            for key, array in weights.items()
            if key.startswith(self._prefix)
        }
        images = [
            self.network.convert_pixels(xp, spec, x)
            for spec, x in zip(self._images, images, strict=True)
        ]
        outputs = self.network.apply(xp, own_weights, features, images)
        if (shape := getattr(outputs, "shape", ()))[:-1] != features.shape[:1]:
            raise InputError(
                f"{type(self.network).__name__}.apply must return an array of "
                f"[{features.shape[0]}, width] for that batch size, got the shape {shape}."
            )
        return xp.reshape(outputs, (*batch_shape, -1)) if len(batch_shape) > 1 else outputs


class Architecture:
    """The policy's network. Its weights have the keys `actor/...`."""

    def __init__(self, policy_spec: PolicySpec) -> None:
        if not policy_spec.network:
            raise ValueError("a neural policy needs a `network`")
        if policy_spec.network_name and not policy_spec.network_class:
            raise InputError(
                f"The policy needs the network {policy_spec.network_name}, which is not loaded. "
                "Use load_policy."
            )
        self._policy_spec = policy_spec
        self._observation_spec = spec = policy_spec.observations
        self._actor_leaves = [leaf for leaf in spec.image_leaves if not leaf.critic_only]
        self.head = policy_spec.network
        self.memory_size = policy_spec.memory_size
        self.encoder = Encoder(
            "actor",
            spec.actor_size,
            self._actor_leaves,
            policy_spec.network_class,
            policy_spec.keypoint_count,
        )

    def init_actor(self, output_gain: float, rng: np.random.Generator) -> Any:
        actions = self._policy_spec.actions
        encoded_size = self.encoder.output_size
        sizes = encoded_size + self.memory_size, *self.head.hidden, actions.output_dim
        weights = init_weights("actor", sizes, output_gain, rng) | self.encoder.init_weights(rng)
        if self.memory_size:
            weights |= init_gru_weights(encoded_size, actions.encoding_size, self.memory_size, rng)
        return weights

    def encode(self, xp: Any, actor: Mapping[str, Any], x: Any) -> Any:
        """Return [..., encoder.output_size] for a learner's `x`, without its critic-only parts."""
        features, images = split_inputs(x)
        features = self._observation_spec.select_actor_features(features)
        return self.encoder.apply(xp, actor, features, images[: len(self._actor_leaves)])

    def apply_head(self, xp: Any, actor: Mapping[str, Any], encoded: Any) -> Any:
        """With memory, `encoded` is followed by the cell's new hidden state."""
        return self.head.bind(actor, "actor").apply(xp, encoded)

    def apply_actor(self, xp: Any, actor: Mapping[str, Any], x: Any) -> Any:
        """Return the outputs of a policy without memory."""
        return self.apply_head(xp, actor, self.encode(xp, actor, x))

    def step_memory(
        self, xp: Any, actor: Mapping[str, Any], encoded: Any, state: Any
    ) -> tuple[Any, Any]:
        """Return the outputs and the next hidden state.

        `state` holds the hidden state, followed by the encoding of the previous action.
        """
        cell = GruCell.from_weights(actor)
        gates = cell.project(xp, encoded, state[..., self.memory_size :])
        hidden = cell.step(xp, gates, state[..., : self.memory_size])
        return self.apply_head(xp, actor, xp.concatenate([encoded, hidden], axis=-1)), hidden

    def zero_input_weights(self, xp: Any, actor: Mapping[str, Any], mask: Any) -> dict[str, Any]:
        """Return `actor` without the weights of the features at which `mask` is 0.

        Those within a user's network are unknown, and stay.
        """
        actor = dict(actor)
        if not self._policy_spec.network_class:
            for key in actor.keys() & {"actor/0/weight", INPUT_WEIGHT_KEY}:
                ones = xp.ones(len(actor[key]) - len(mask), mask.dtype)
                actor[key] = actor[key] * xp.concatenate([mask, ones])[:, None]
        return actor

    @cached_property
    def shared_critic_encoder(self) -> CriticEncoder:
        """For a critic that reads the actor's encoding instead of the actor's images."""
        if not self.encoder.network:
            return self.critic_encoder
        spec = self._observation_spec
        start = len(self._actor_leaves)
        encoder = Encoder("critic", spec.size, spec.image_leaves[start:])
        return CriticEncoder(encoder, start, self.encoder.output_size)

    @cached_property
    def critic_encoder(self) -> CriticEncoder:
        """For a critic that has no weights in common with the actor."""
        spec = self._observation_spec
        encoder = Encoder(
            "critic",
            spec.size,
            spec.image_leaves,
            self._policy_spec.network_class,
            self._policy_spec.keypoint_count,
        )
        return CriticEncoder(encoder, 0, 0)


class CriticEncoder(NamedTuple):
    """Computes a critic's inputs, from the critic-only parts of an observation too."""

    encoder: Encoder
    first_image: int
    shared_size: int

    @property
    def output_size(self) -> int:
        return self.encoder.output_size + self.shared_size

    def init_weights(self, rng: np.random.Generator) -> Any:
        return self.encoder.init_weights(rng)

    def apply(self, xp: Any, critic: Mapping[str, Any], x: Any, actor_encoding: Any = None) -> Any:
        features, images = split_inputs(x)
        encoded = self.encoder.apply(xp, critic, features, images[self.first_image :])
        return xp.concatenate([encoded, actor_encoding], axis=-1) if self.shared_size else encoded
