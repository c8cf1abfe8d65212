"""Compiled action selection from linear scores. An empty `action_mask` allows every action."""

import numpy as np

from simyard.controllers.learning.td.state import (
    LearnedState,
    ScratchBuffers,
    SparseFeatures,
    TDConfig,
    TDMethod,
)
from simyard.controllers.linear.encoder import compute_weighted_sum
from simyard.sims.common.arrays import Array
from simyard.sims.jit.kernels import jit_inline
from simyard.sims.jit.rng import sample_uniform

_MAGNITUDE_MASK = 2**63 - 1


@jit_inline
def compute_value(weights: Array, features: SparseFeatures, column: int) -> float:
    indices, activations, active_count = features
    value = 0.0
    for i in range(active_count):
        value += activations[i] * weights[indices[i], column]
    return value


@jit_inline
def select_action(
    config: TDConfig,
    learned: LearnedState,
    scratch: ScratchBuffers,
    features: SparseFeatures,
    action_mask: Array,
    exploration: float,
) -> tuple[int, float]:
    """Return an exploratory action and the maximum score. Ties are broken at random."""
    indices, activations, active_count = features
    scores = scratch.scores
    statistics = learned.statistics[0]
    if len(learned.greedy_cache) and learned.greedy_cache[indices[0]].margin > 0:
        action = learned.greedy_cache[indices[0]].action
        tie_count = 1
        max_score = learned.weights[indices[0], action]
    else:
        compute_weighted_sum(learned.weights, indices, activations, active_count, scores)
        for candidate in range(len(action_mask)):
            scores[candidate] = scores[candidate] if action_mask[candidate] else -np.inf
        action, tie_count = _argmax_with_ties(scores)
        max_score = scores[action]
        if len(learned.greedy_cache):
            cache_entry = learned.greedy_cache[indices[0]]
            scores[action] = -np.inf
            cache_entry.action = action
            cache_entry.margin = (
                0.0 if tie_count > 1 else max_score - scores[_argmax_with_ties(scores)[0]]
            )
            scores[action] = max_score
    if config.uses_softmax:
        temperature = 1.0 if config.method == TDMethod.ACTOR_CRITIC else exploration
        return _sample_softmax(
            scores, max_score, temperature, sample_uniform(statistics)
        ), max_score
    if sample_uniform(statistics) < exploration:
        while True:
            action = scratch.exploration_actions[
                int(sample_uniform(statistics) * len(scratch.exploration_actions))
            ]
            if not len(action_mask) or action_mask[action]:
                return action, max_score
    if tie_count > 1:
        tie_index = int(sample_uniform(statistics) * tie_count)
        for action in range(len(scores)):
            tie_index -= scores[action] == max_score
            if tie_index < 0:
                break
    return action, max_score


@jit_inline
def _argmax_with_ties(scores: Array) -> tuple[int, int]:
    """Return the last index of the maximum score, and the number of scores that equal it.

    A float's bits, with the magnitude flipped if it is negative, sort as integers in the float's
    order. LLVM vectorizes an integer maximum eight wide, but not a floating-point maximum.
    """
    bits = scores.view(np.int64)
    max_bits = -_MAGNITUDE_MASK - 1
    for index in range(len(bits)):
        max_bits = max(max_bits, bits[index] ^ ((bits[index] >> 63) & _MAGNITUDE_MASK))
    max_bits ^= (max_bits >> 63) & _MAGNITUDE_MASK
    last_index = tie_count = 0
    for index in range(len(bits)):
        last_index = max(last_index, index * (bits[index] == max_bits))
        tie_count = tie_count + (bits[index] == max_bits)
    return last_index, tie_count


@jit_inline
def _sample_softmax(
    scores: Array, max_score: float, temperature: float, uniform_sample: float
) -> int:
    """Sample an action from the softmax, and overwrite `scores` with the probabilities."""
    total = 0.0
    sampled_action = 0
    for action in range(len(scores)):
        scores[action] = np.exp((scores[action] - max_score) / temperature)
        total += scores[action]
    for action in range(len(scores)):
        scores[action] /= total
        sampled_action = action if uniform_sample >= 0 and scores[action] > 0 else sampled_action
        uniform_sample -= scores[action]
    return sampled_action
