"""Build a feature encoder of each kind over a task's observation space."""

import math
from collections.abc import Sequence
from contextlib import closing
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from simyard.controllers.controlled_env import ControlledVectorEnv
from simyard.controllers.linear.adaptation import split_cells
from simyard.controllers.linear.encoder import EncoderKind, FeatureEncoder
from simyard.controllers.linear.settings import ApproximatorSettings, PartitionSettings
from simyard.controllers.policies.policy import PolicySpec
from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import InputError
from simyard.sims.common.fields import OBSERVATION_BOUND
from simyard.sims.vector.env_batch import EnvBatch, EnvSource

MAX_WEIGHTS = 50_000_000
_HASH_TABLE_WEIGHTS = 2**22
_MAX_DENSE_FEATURES = 20_000
_MAX_FUZZY_DIMENSION = 10
_BOUNDS_ESTIMATION_STEPS = 2000


class ObservationBounds(NamedTuple):
    """The bounding box of the flattened observation. Each integer value occupies unit width."""

    low: Array
    high: Array
    counts: Array
    """The number of values of each dimension, or 0 if it is continuous."""


def get_discrete_bounds(policy_spec: PolicySpec) -> ObservationBounds:
    """Return the bounds of the discrete dimensions, with NaN for the continuous ones."""
    leaves = policy_spec.observations.actor_leaves
    counts = np.concatenate([leaf.counts or [0] * leaf.size for leaf in leaves])
    low = np.concatenate([leaf.starts or [np.nan] * leaf.size for leaf in leaves]) - 0.5
    return ObservationBounds(low, low + counts, counts)


def resolve_bounds(
    source: EnvSource, policy_spec: PolicySpec, settings: PartitionSettings
) -> ObservationBounds:
    """Return the configured bounds, or the space's, or a padded range from a random rollout."""
    low, high, counts = get_discrete_bounds(policy_spec)
    for name, override in (("low", settings.low), ("high", settings.high)):
        if override and len(override) != len(low):
            raise InputError(f"algo.{name} needs one value per observation dimension ({len(low)}).")
    if not counts.all() and not (settings.low and settings.high):
        with closing(EnvBatch(source, source.shard_size or 8)) as envs:
            low, high = np.where(counts, (low, high), _estimate_bounds(envs, policy_spec))
    low = np.array(settings.low or low, float)
    high = np.array(settings.high or high, float)
    if (low >= high).any():
        raise InputError(
            f"algo.low must be below algo.high, but is not in dimension {(low >= high).argmax()}."
        )
    return ObservationBounds(low, high, counts)


def build_encoder(
    settings: ApproximatorSettings, bounds: ObservationBounds, output_dim: int, seed: int
) -> FeatureEncoder:
    """Build the encoder that `settings` names. Each feature will have `output_dim` weights."""
    kind = settings.approximator
    dimension = len(bounds.low)
    if kind == "table":
        return build_table_encoder(bounds, output_dim)
    if kind == "fuzzy":
        return build_fuzzy_encoder(settings, bounds, output_dim)
    if kind in ("aggregation", "tiles"):
        is_tiled = kind == "tiles"
        cells = _get_cell_counts(settings, bounds, 10 if is_tiled else 20)
        return _build_tiling_encoder(
            bounds, cells, settings.tilings if is_tiled else 1, output_dim, is_tiled
        )
    if kind == "adaptive":
        node_count = 2 * _check_feature_count(settings.features or 600, output_dim)
        boxes = np.tile(np.repeat([0.0, 1.0], dimension), (node_count, 1))
        links = np.zeros(node_count)
        split_axes = np.full(node_count, -1)
        tree = _make_encoder(
            EncoderKind.TREE, bounds, node_count // 2, 1, boxes, strides=split_axes, links=links
        )
        # Start from a uniform partition: a single cell would lose the optimistic initial values
        # that drive exploration.
        new_features = np.zeros(1)
        while len(new_features) and new_features[-1] < tree.feature_count // 4:
            new_features = split_cells(tree, np.ones(tree.feature_count))[1]
        return tree
    if kind == "polynomial":
        _check_feature_count(
            math.comb(dimension + settings.degree, dimension),
            output_dim,
            _MAX_DENSE_FEATURES,
            "algo.degree",
        )
        terms = combinations_with_replacement(range(dimension + 1), settings.degree)
        powers = np.array([np.bincount(term, minlength=dimension + 1)[1:] for term in terms])
        return _make_encoder(EncoderKind.POLYNOMIAL, bounds, len(powers), len(powers), powers)
    if kind == "rbf":
        cells = _get_cell_counts(settings, bounds, min(max(round(200 ** (1 / dimension)), 2), 15))
        feature_count = _check_feature_count(
            math.prod(cells.tolist()), output_dim, _MAX_DENSE_FEATURES, "algo.cells"
        )
        centers = (
            np.indices(cells.tolist()).reshape(dimension, -1) / np.maximum(cells - 1, 1)[:, None]
        )
        width = settings.radius or 0.6 / max(cells.min() - 1, 1)
        return _make_encoder(EncoderKind.RBF, bounds, feature_count, feature_count, centers, width)
    from scipy.stats import qmc

    feature_count = _check_feature_count(settings.features or 500, output_dim, _MAX_DENSE_FEATURES)
    centers = qmc.Halton(dimension, rng=seed).random(feature_count)
    max_active = min(settings.active, feature_count)
    if kind == "kanerva":
        return _make_encoder(EncoderKind.KANERVA, bounds, feature_count, max_active, centers.T)
    default_radius = np.median(
        [np.sort(np.linalg.norm(centers - x, axis=1))[max_active - 1] for x in centers[:50]]
    )
    return _make_encoder(
        EncoderKind.COARSE,
        bounds,
        feature_count,
        feature_count,
        centers.T,
        settings.radius or default_radius,
    )


def build_table_encoder(bounds: ObservationBounds, output_dim: int) -> FeatureEncoder:
    if not bounds.counts.all():
        raise InputError(
            "A table needs discrete observations, and these are continuous. Valid choices of "
            "algo.approximator: tiles, aggregation, adaptive, coarse, kanerva, rbf, polynomial, "
            "fuzzy."
        )
    return _build_tiling_encoder(bounds, bounds.counts, 1, output_dim, False)


def build_fuzzy_encoder(
    settings: PartitionSettings,
    bounds: ObservationBounds,
    output_dim: int,
    default_cores: Sequence[Sequence[float]] = (),
) -> FeatureEncoder:
    """Build a fuzzy partition. Any setting that shapes it overrides `default_cores`."""
    if (dimension := len(bounds.low)) > _MAX_FUZZY_DIMENSION:
        raise InputError(
            f"A fuzzy partition supports up to {_MAX_FUZZY_DIMENSION} dimensions, not {dimension}."
        )
    cores: Any = settings.cores or (
        () if settings.cells or settings.low or settings.high else default_cores
    )
    if not cores:
        cores_per_axis = min(int(settings.default_core_count ** (1 / dimension)) | 1, 101)
        cells = np.maximum(_get_cell_counts(settings, bounds, max(cores_per_axis, 3)), 2)
        _check_feature_count(math.prod(cells.tolist()), output_dim)
        inset = np.where(bounds.counts > 1, 0.5, 0)
        cores = list(map(np.linspace, bounds.low + inset, bounds.high - inset, cells, strict=True))
    if len(cores) != dimension or any(
        len(axis_cores) < 2 or (np.diff(axis_cores) <= 0).any() for axis_cores in cores
    ):
        raise InputError(f"algo.cores needs {dimension} lists of two or more increasing values.")
    counts = [len(axis_cores) for axis_cores in cores]
    feature_count = _check_feature_count(math.prod(counts), output_dim)
    padded = [np.pad(axis_cores, (0, max(counts) - len(axis_cores))) for axis_cores in cores]
    return _make_encoder(
        EncoderKind.FUZZY,
        bounds,
        feature_count,
        2**dimension,
        padded,
        counts=counts,
        strides=_compute_strides(counts),
    )


def get_core_points(encoder: FeatureEncoder) -> Array:
    """Return the point where each feature of a fuzzy partition is 1, [features, dimension]."""
    axes = [
        axis_cores[:count]
        for axis_cores, count in zip(encoder.anchors, encoder.counts, strict=True)
    ]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(encoder.feature_count, -1)


def _build_tiling_encoder(
    bounds: ObservationBounds, cells: Array, tiling_count: int, output_dim: int, may_hash: bool
) -> FeatureEncoder:
    """Offset tiling t by t (1, 3, 5, ...) / tiling_count cells (Miller and Glanz 1996)."""
    shifts = (
        np.outer(range(tiling_count), 2 * np.arange(len(cells)) + 1) % tiling_count / tiling_count
    )
    shifts *= cells != bounds.counts
    counts = (cells + shifts.any(axis=0)).tolist()
    feature_count = tiling_count * math.prod(counts)
    hash_size = max(_HASH_TABLE_WEIGHTS // output_dim, 1024) | 1
    if may_hash and feature_count > hash_size:
        feature_count = hash_size
        strides = np.random.default_rng(0).integers(hash_size, size=len(cells) + 1).tolist()
    else:
        strides = [
            *_compute_strides(counts),
            _check_feature_count(feature_count, output_dim) // tiling_count,
        ]
    encoder = _make_encoder(
        EncoderKind.TILES,
        bounds,
        feature_count,
        tiling_count,
        shifts,
        1 / tiling_count,
        counts,
        strides,
    )
    return encoder._replace(scale=encoder.scale * cells)


def _make_encoder(
    kind: EncoderKind,
    bounds: ObservationBounds,
    feature_count: int,
    max_active: int,
    anchors: Any,
    width: float = 0.0,
    counts: Any = None,
    strides: Any = (),
    links: Any = (),
) -> FeatureEncoder:
    integer_arrays = bounds.counts if counts is None else counts, strides, links
    counts, strides, links = (np.array(array, np.int64) for array in integer_arrays)
    box = (bounds.low, 1 / (bounds.high - bounds.low))
    anchors = np.ascontiguousarray(anchors, float)
    return FeatureEncoder(
        int(kind), feature_count, max_active, float(width), *box, counts, strides, anchors, links
    )


def _get_cell_counts(
    settings: PartitionSettings, bounds: ObservationBounds, default_count: int
) -> Array:
    cells = np.array(settings.cells or default_count)
    if cells.ndim and len(cells) != len(bounds.low):
        raise InputError(
            f"algo.cells needs one value, or one per observation dimension ({len(bounds.low)})."
        )
    return np.where(bounds.counts, np.minimum(cells, bounds.counts), cells)


def _compute_strides(counts: Sequence[int]) -> list[int]:
    return [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]


def _check_feature_count(
    feature_count: int, output_dim: int, max_features: int = MAX_WEIGHTS, setting_name: str = ""
) -> int:
    if feature_count > (max_features := min(max_features, MAX_WEIGHTS // output_dim)):
        raise InputError(
            f"The approximator would have 10^{math.log10(feature_count):.1f} features; the limit "
            f"is {max_features:,}. Lower {setting_name or 'algo.cells or algo.features'}, "
            "or use tiles or kanerva."
        )
    return feature_count


def _estimate_bounds(envs: EnvBatch, policy_spec: PolicySpec) -> Array:
    """Return the space's bounds, [2, dimension], estimating missing ones from a random rollout."""
    observation_spec = policy_spec.observations
    actions = policy_spec.actions.base_distribution
    observation = envs.reset(range(envs.num_envs))
    leaf_bounds = list[Array]()
    for leaf in observation_spec.actor_leaves:
        space: Any = envs.observation_space
        for key in leaf.path:
            space = space[key]
        low_and_high = (
            getattr(space, "low", np.zeros(leaf.shape)),
            getattr(space, "high", np.ones(leaf.shape)),
        )
        leaf_bounds.append(np.array(low_and_high, float).reshape(2, -1))
    bounds = np.hstack(leaf_bounds)
    is_unbounded = (np.abs(bounds) >= 1e30) | (
        isinstance(envs.first_env, ControlledVectorEnv) & (np.abs(bounds) == OBSERVATION_BOUND)
    )
    if is_unbounded.any():
        rngs = np.random.default_rng(0).spawn(envs.num_envs)
        samples = []
        for _ in range(_BOUNDS_ESTIMATION_STEPS // envs.num_envs + 1):
            random_actions = actions.sample_random(
                rngs, actions.pad_mask(observation_spec.get_mask(observation))
            )
            observation = (step := envs.step(actions.decode(random_actions))).observation
            samples.append(observation_spec.flatten_values(step.next_observation))
        low = np.min(samples, axis=(0, 1))
        high = np.max(samples, axis=(0, 1))
        bounds = np.where(
            is_unbounded, [low - 0.1 * (high - low), high + 0.1 * (high - low)], bounds
        )
    bounds[1] += bounds[0] == bounds[1]
    return bounds
