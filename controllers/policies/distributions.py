"""Action distributions, generic over the array namespace `xp`: NumPy to act, JAX to learn.

A raw action is a sample of the distribution. `decode` maps it to the environment's action space.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import convert_lists_to_tuples

MAX_OUTPUTS = 100_000
MAX_ENUMERATED_INTEGERS = 32
"""An integer Box dimension with at most this many values can be treated as categorical."""
_MAX_EXACT_INTEGER = 2**53  # In float64
_WIDE_HALF_RANGE = 100
_MASKED_LOGIT = -1e9  # Finite, so that a masked action adds 0 to the entropy, not NaN.


@dataclass(frozen=True)
class DiagonalGaussian:
    """For a Box. Raw actions of -1 and 1 map to the bounds. A bound of None is infinite."""

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float | None, ...]
    high: tuple[float | None, ...]
    scale: float | tuple[float, ...] | None = None
    """If set, the magnitude of a raw action of 1 in the `wide_dims` whose half range exceeds it.

    A raw action of 0 is then the in-bounds value nearest to 0. A tuple is per dimension.
    """

    def __post_init__(self) -> None:
        if isinstance(self.scale, tuple) and len(self.scale) != len(self.low):
            raise InputError(
                f"algo.action_scale has {len(self.scale)} entries for {len(self.low)} dimensions."
            )

    def to_json(self) -> dict[str, Any]:
        return {
            "type": "gaussian",
            "shape": self.shape,
            "dtype": self.dtype,
            "low": self.low,
            "high": self.high,
            "scale": self.scale,
        }

    @property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @cached_property
    def half_ranges(self) -> Array:
        """Half of each dimension's range, which is infinite where a bound is missing."""
        low, high = self._get_bounds(np.float64)
        return np.asarray(high / 2 - low / 2)

    @property
    def wide_dims(self) -> Array:
        """Mask of the dimensions whose range is too wide to indicate a useful action magnitude."""
        return self.half_ranges > _WIDE_HALF_RANGE

    @property
    def scaled_dims(self) -> Array:
        """Mask of the dimensions whose bounds are not at raw actions of -1 and 1."""
        if self.scale is None:
            return ~self._is_bounded
        return self.wide_dims & (self.half_ranges > self.scale)

    @property
    def output_dim(self) -> int:
        return len(self.low)

    @property
    def action_dim(self) -> int:
        return len(self.low)

    @property
    def encoding_size(self) -> int:
        return len(self.low)

    def encode_action(self, xp: Any, raw_actions: Any) -> Any:
        """Return [..., encoding_size]: the previous action as a recurrent cell's input."""
        return xp.clip(raw_actions, -1, 1)

    @property
    def base_distribution(self) -> ActionDistribution:
        """The default distribution of the action space, without a learner's modifications."""
        return DiagonalGaussian(self.shape, self.dtype, self.low, self.high)

    def pad_mask(self, mask: Array | None) -> None:
        if mask is not None:
            raise InputError("An action mask needs a Discrete or MultiDiscrete action space.")

    def sample_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.standard_normal((*shape, len(self.low)), np.float32)

    def get_mode(self, outputs: Array, mask: Array | None) -> Array:
        """Return the deterministic raw action."""
        return outputs

    def sample(self, outputs: Array, noise: Array, mask: Array | None) -> Array:
        return np.asarray(outputs + noise)

    def sample_random(self, rngs: Sequence[np.random.Generator], mask: Array | None) -> Array:
        uniform = [rng.uniform(-1, 1, self.output_dim) for rng in rngs]
        normal = [rng.standard_normal(self.output_dim) for rng in rngs]
        return np.where(self._is_bounded, uniform, normal)

    def log_prob(self, xp: Any, outputs: Any, log_std: Any, raw_actions: Any, mask: Any) -> Any:
        z = (raw_actions - outputs) * xp.exp(-log_std)
        return xp.sum(-0.5 * z * z - log_std - 0.5 * math.log(2 * math.pi), axis=-1)

    def entropy(self, xp: Any, outputs: Any, log_std: Any, mask: Any) -> Any:
        return xp.sum(log_std + 0.5 * math.log(2 * math.pi * math.e))

    def decode(self, raw_actions: Array) -> Array:
        low, high, center, half_range = self.scaling
        actions = np.minimum(np.maximum(center + half_range * raw_actions, low), high)
        if self.is_integer:
            actions = np.rint(actions)
        return np.asarray(actions, self.dtype).reshape(len(raw_actions), *self.shape)

    @cached_property
    def _is_bounded(self) -> Array:
        return np.array([None not in pair for pair in zip(self.low, self.high, strict=True)])

    @cached_property
    def scaling(self) -> tuple[Array, ...]:
        """Each dimension's low bound, high bound, center and half range."""
        low, high = self._get_bounds(np.float64 if self.is_integer else self.dtype)
        scale = np.asarray(self.scale or 1, low.dtype)
        scaled_low = np.where(self.scaled_dims, -scale, low)
        scaled_high = np.where(self.scaled_dims, scale, high)
        center = (scaled_high / 2 + scaled_low / 2).clip(low, high)
        half_range = scaled_high / 2 - scaled_low / 2
        if self.is_integer:
            low, high = np.clip([low, high], -_MAX_EXACT_INTEGER, _MAX_EXACT_INTEGER)
            half_range += 0.5  # So that as many raw actions round to a bound as to any other value
        return low, high, center, half_range

    def _get_bounds(self, dtype: Any) -> tuple[Array, Array]:
        low = np.array([-np.inf if x is None else x for x in self.low], dtype)
        high = np.array([np.inf if x is None else x for x in self.high], dtype)
        return low, high


@dataclass(frozen=True)
class TanhGaussian(DiagonalGaussian):
    """A Gaussian squashed by tanh. The network outputs the means, then the log deviations."""

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"type": "tanh_gaussian"}

    @property
    def output_dim(self) -> int:
        return 2 * len(self.low)

    def get_mode(self, outputs: Array, mask: Array | None) -> Array:
        return np.asarray(np.tanh(outputs[..., : len(self.low)]))

    def sample(self, outputs: Array, noise: Array, mask: Array | None) -> Array:
        return np.asarray(np.tanh(self._sample_pre_tanh(np, outputs, noise)[0]))

    def sample_with_log_prob(self, xp: Any, outputs: Any, noise: Any) -> tuple[Any, Any]:
        """Return raw actions for standard normal `noise`, and their log densities."""
        pre_tanh, log_std = self._sample_pre_tanh(xp, outputs, noise)
        # log(1 - tanh^2), in a form that does not overflow
        log_jacobian = 2 * (math.log(2) - xp.logaddexp(pre_tanh, -pre_tanh))
        log_probs = -0.5 * noise * noise - log_std - 0.5 * math.log(2 * math.pi) - log_jacobian
        return xp.tanh(pre_tanh), log_probs.sum(axis=-1)

    def _sample_pre_tanh(self, xp: Any, outputs: Any, noise: Any) -> tuple[Any, Any]:
        action_dim = len(self.low)
        # A soft clamp to (-5, 1), which is 0 for an untrained network.
        log_std = 3 * xp.tanh(outputs[..., action_dim:] / 3 + math.atanh(2 / 3)) - 2
        return outputs[..., :action_dim] + xp.exp(log_std) * noise, log_std


@dataclass(frozen=True)
class Categorical:
    """For Discrete, MultiDiscrete and MultiBinary. Logits are padded to [action_dim, max count]."""

    shape: tuple[int, ...]
    dtype: str
    counts: tuple[int, ...]
    starts: tuple[int, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "type": "categorical",
            "shape": self.shape,
            "dtype": self.dtype,
            "counts": self.counts,
            "starts": self.starts,
        }

    @property
    def output_dim(self) -> int:
        return len(self.counts) * max(self.counts)

    @property
    def action_dim(self) -> int:
        return len(self.counts)

    @property
    def encoding_size(self) -> int:
        return sum(self.counts)

    def encode_action(self, xp: Any, raw_actions: Any) -> Any:
        """Return [..., encoding_size]: one-hot in each dimension, as a recurrent cell's input."""
        dimensions, choices = np.nonzero(self.valid_cells)
        return xp.astype(xp.equal(xp.take(raw_actions, dimensions, axis=-1), choices), np.float32)

    @property
    def base_distribution(self) -> ActionDistribution:
        return self

    @property
    def joint_action_count(self) -> int:
        """The number of joint actions: the product of the dimensions' choice counts."""
        return math.prod(self.counts)

    @cached_property
    def joint_actions(self) -> Array:
        """Every raw action, [joint_action_count, action_dim]."""
        return np.indices(self.counts).reshape(self.action_dim, -1).T

    def get_joint_mask(self, padded_mask: Array) -> Array:
        """Convert the result of `pad_mask` to a mask of [batch, joint_action_count]."""
        return np.ascontiguousarray(
            padded_mask[:, range(self.action_dim), self.joint_actions].all(axis=2)
        )

    def pad_mask(self, mask: Array | None) -> Array | None:
        """Pad an environment's mask from [batch, choices] to [batch, action_dim, max count]."""
        if mask is None:
            return None
        mask = mask.reshape(len(mask), -1)
        if mask.shape[1] != sum(self.counts):
            raise InputError(
                f"The action mask has {mask.shape[1]} entries for {sum(self.counts)} choices."
            )
        padded_mask = np.zeros((len(mask), *self.valid_cells.shape), bool)
        padded_mask[:, self.valid_cells] = mask != 0
        return padded_mask

    def sample_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return rng.gumbel(size=(*shape, self.output_dim)).astype(np.float32)

    def get_mode(self, outputs: Array, mask: Array | None) -> Array:
        """Return the valid raw action with the highest logit."""
        return np.asarray(self.get_masked_logits(np, outputs, mask).argmax(axis=-1))

    def sample(self, outputs: Array, noise: Array, mask: Array | None) -> Array:
        return self.get_mode(outputs + noise, mask)

    def sample_random(self, rngs: Sequence[np.random.Generator], mask: Array | None) -> Array:
        return self.get_mode(np.array([self.sample_noise(rng, ()) for rng in rngs]), mask)

    def log_prob(self, xp: Any, outputs: Any, log_std: Any, raw_actions: Any, mask: Any) -> Any:
        one_hot = raw_actions[..., None] == xp.arange(max(self.counts))
        return (one_hot * self._log_softmax(xp, outputs, mask)).sum(axis=-1).sum(axis=-1)

    def entropy(self, xp: Any, outputs: Any, log_std: Any, mask: Any) -> Any:
        log_probs = self._log_softmax(xp, outputs, mask)
        return -xp.sum(xp.exp(log_probs) * log_probs, axis=(-2, -1))

    def decode(self, raw_actions: Array) -> Array:
        return np.asarray(raw_actions + self._starts, self.dtype).reshape(
            len(raw_actions), *self.shape
        )

    @cached_property
    def valid_cells(self) -> Array:
        """Mask of the cells of the padded logits that are not padding."""
        return np.arange(max(self.counts)) < np.array(self.counts)[:, None]

    @cached_property
    def _starts(self) -> Array:
        return np.array(self.starts)

    def get_masked_logits(self, xp: Any, outputs: Any, mask: Any) -> Any:
        """Return logits of [..., action_dim, max count], very negative if masked or padding."""
        logits = outputs.reshape(*outputs.shape[:-1], *self.valid_cells.shape)
        if mask is None and self.output_dim == sum(self.counts):
            return logits
        # Padding ranks below a masked action, so that even an all-false mask selects a real one.
        masked_logits = logits if mask is None else xp.where(mask, logits, _MASKED_LOGIT)
        return xp.where(self.valid_cells, masked_logits, 2 * _MASKED_LOGIT)

    def _log_softmax(self, xp: Any, outputs: Any, mask: Any) -> Any:
        logits = self.get_masked_logits(xp, outputs, mask)
        shifted = logits - xp.max(logits, axis=-1, keepdims=True)
        return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


@dataclass(frozen=True)
class DiscretizedBox(Categorical):
    """A categorical distribution over evenly spaced values of each dimension of a Box."""

    low: tuple[float | None, ...]
    high: tuple[float | None, ...]

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"type": "discretized_box", "low": self.low, "high": self.high}

    @classmethod
    def from_box(cls, box: DiagonalGaussian, level_count: int) -> DiscretizedBox:
        """A small integer dimension gets one level for each value, regardless of `level_count`."""
        value_counts = 2 * box.half_ranges + 1
        is_enumerated = box.is_integer & (value_counts <= max(level_count, MAX_ENUMERATED_INTEGERS))
        counts = np.where(is_enumerated, value_counts, level_count).astype(int).tolist()
        return cls(box.shape, box.dtype, tuple(counts), (0,) * len(counts), box.low, box.high)

    @cached_property
    def base_distribution(self) -> DiagonalGaussian:
        return DiagonalGaussian(self.shape, self.dtype, self.low, self.high)

    def decode(self, raw_actions: Array) -> Array:
        return self.base_distribution.decode(2 * raw_actions / self._interval_counts - 1)

    @cached_property
    def _interval_counts(self) -> Array:
        return np.asarray(np.maximum(np.array(self.counts) - 1, 1))


ActionDistribution = DiagonalGaussian | Categorical

# Each stored `type`: the class, and the stored keys of its arguments after `shape` and `dtype`.
_STORED_TYPES: dict[str, tuple[type[ActionDistribution], tuple[str, ...]]] = {
    "gaussian": (DiagonalGaussian, ("low", "high", "scale")),
    "tanh_gaussian": (TanhGaussian, ("low", "high", "scale")),
    "categorical": (Categorical, ("counts", "starts")),
    "discretized_box": (DiscretizedBox, ("counts", "starts", "low", "high")),
}


def make_distribution(space: Space[Any]) -> ActionDistribution:
    distribution: ActionDistribution
    dtype = str(space.dtype)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        distribution = DiagonalGaussian(
            space.shape, dtype, _convert_bounds(space.low), _convert_bounds(space.high)
        )
    elif isinstance(space, spaces.Box):
        distribution = _make_integer_box(space)
    elif isinstance(space, spaces.Discrete):
        distribution = Categorical((), dtype, (int(space.n),), (int(space.start),))
    elif isinstance(space, spaces.MultiDiscrete):
        counts, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        distribution = Categorical(space.shape, dtype, tuple(counts), tuple(starts))
    elif isinstance(space, spaces.MultiBinary):
        size = math.prod(space.shape)
        distribution = Categorical(tuple(map(int, space.shape)), dtype, (2,) * size, (0,) * size)
    else:
        raise InputError(
            f"Unsupported action space {space}. "
            "Valid choices: Box, Discrete, MultiDiscrete, MultiBinary."
        )
    if distribution.output_dim > MAX_OUTPUTS:
        raise InputError(
            f"The actions need {distribution.output_dim:,} outputs; the limit is {MAX_OUTPUTS:,}."
        )
    return distribution


def distribution_from_json(data: dict[str, Any]) -> ActionDistribution:
    data = convert_lists_to_tuples(data)
    if data["type"] not in _STORED_TYPES:
        raise ValueError(f"unknown action distribution {data['type']!r}")
    distribution_class, keys = _STORED_TYPES[data["type"]]
    return distribution_class(data["shape"], data["dtype"], *(data[key] for key in keys))


def _make_integer_box(space: spaces.Box) -> DiagonalGaussian:
    """Gymnasium stores an infinite bound as the dtype's limit, which float64 may not represent."""
    low = [int(value) for value in space.low.flat]
    high = [int(value) for value in space.high.flat]
    if max(low, default=0) > _MAX_EXACT_INTEGER or min(high, default=0) < -_MAX_EXACT_INTEGER:
        raise InputError(f"The action space {space} has no value between -2**53 and 2**53.")
    return DiagonalGaussian(
        shape=space.shape,
        dtype=str(space.dtype),
        low=tuple(None if value < -_MAX_EXACT_INTEGER else value for value in low),
        high=tuple(None if value > _MAX_EXACT_INTEGER else value for value in high),
    )


def _convert_bounds(values: Array) -> tuple[float | None, ...]:
    """Map infinite bounds to None, including the float32 maximum that some environments use."""
    return tuple(value if abs(value) < 1e30 else None for value in values.ravel().tolist())
