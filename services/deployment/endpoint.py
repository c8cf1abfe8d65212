"""JSON inference requests and responses for a policy. docs/deployment.md has the format."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from simyard.controllers.policies.architecture import join_inputs, split_inputs
from simyard.controllers.policies.neural import STATE_KEY
from simyard.controllers.policies.policy import PolicyState, StandalonePolicy
from simyard.sims.common.arrays import Array, tree_map
from simyard.sims.common.errors import InputError, RequestTooLargeError
from simyard.sims.common.keys import ACTION_MASK_KEY

MAX_OBSERVATIONS = 10_000
_MAX_ARRAY_ELEMENTS = 50_000_000
"""Features or outputs per request: a small body may expand to many."""


class InferenceRequest(NamedTuple):
    features: Any
    mask: Array | None
    state: PolicyState
    is_single: bool


class Endpoint:
    max_bytes = 16 * 2**20

    def __init__(self, policy: StandalonePolicy, description: dict[str, Any]) -> None:
        self._policy = policy
        self.description = description
        spec = policy.policy_spec.observations
        row_size = max(spec.actor_size + spec.pixel_count, policy.output_count)
        self._max_batch_size = min(MAX_OBSERVATIONS, _MAX_ARRAY_ELEMENTS // row_size)

    def parse_request(self, body: bytes) -> InferenceRequest:
        observation_spec = self._policy.policy_spec.observations
        try:
            request = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The body is not JSON: {error}.") from None
        keys = (
            ["observation", ACTION_MASK_KEY] if observation_spec.mask_in_info else ["observation"]
        )
        batch_keys = [f"{key}s" for key in keys]
        states = None
        if isinstance(request, dict) and self._policy.policy_spec.state_size:
            is_single = keys[0] in request
            states = [request.pop("state", None)] if is_single else request.pop("states", None)
        if not isinstance(request, dict) or set(request) not in (set(keys), set(batch_keys)):
            raise InputError(f"Send an object with the keys {keys}, or for a batch {batch_keys}.")
        is_single = keys[0] in request
        columns = [[request[key]] if is_single else request[f"{key}s"] for key in keys]
        if not all(
            isinstance(column, list) and 0 < len(column) == len(columns[0]) for column in columns
        ):
            raise InputError(f"{' and '.join(batch_keys)} must be a list, with an entry for each.")
        if len(rows := columns[0]) > self._max_batch_size:
            raise RequestTooLargeError(
                f"{len(rows):,} observations are over the limit of {self._max_batch_size:,}."
            )
        if observation_spec.mask_in_info:
            rows = [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
        state = self._parse_states(states, len(rows))
        return InferenceRequest(*self._encode_observations(rows), state, is_single)

    def compute_responses(self, requests: Sequence[InferenceRequest]) -> list[dict[str, Any]]:
        inputs = [split_inputs(request.features) for request in requests]
        features, images = tree_map(_concatenate, *inputs)
        masks = [request.mask for request in requests if request.mask is not None]
        actions, state = self._policy.select_actions(
            join_inputs(features, images),
            np.concatenate(masks) if masks else None,
            tree_map(_concatenate, *(request.state for request in requests)),
        )
        columns = {"action": actions} | ({"state": state[STATE_KEY]} if state else {})
        ends = np.cumsum([len(x.features) for x in inputs])
        return [
            {name: column[start].tolist() for name, column in columns.items()}
            if request.is_single
            else {f"{name}s": column[start:end].tolist() for name, column in columns.items()}
            for request, start, end in zip(requests, [0, *ends[:-1]], ends, strict=True)
        ]

    def _parse_states(self, rows: Any, row_count: int) -> PolicyState:
        """A missing or null state is that of an episode's start."""
        state = self._policy.get_initial_state(row_count)
        if rows is None:
            return state
        if not isinstance(rows, list) or len(rows) != row_count:
            raise InputError("states must be a list, with an entry for each observation.")
        size = self._policy.policy_spec.state_size
        for index, row in enumerate(rows):
            if row is None:
                continue
            is_valid = isinstance(row, list) and len(row) == size
            if not (is_valid and all(isinstance(x, int | float) and abs(x) < 2 for x in row)):
                raise InputError(
                    f"A state must be the {size} numbers of the previous response, or null at the "
                    "start of an episode."
                )
            state[STATE_KEY][index] = row
        return state

    def _encode_observations(self, rows: list[Any]) -> tuple[Any, Array | None]:
        observation_spec = self._policy.policy_spec.observations
        box_paths = {leaf.path for leaf in observation_spec.actor_leaves if not leaf.counts}
        batch = observation_spec.build_observations(
            [
                _extract_column(rows, path, path not in box_paths)
                for path in observation_spec.input_paths
            ]
        )
        with np.errstate(over="ignore", invalid="ignore"):  # The policy rejects overflow.
            features, mask = self._policy.encode_observations(batch)
        if mask is not None and not mask.any(axis=2).all():
            raise InputError("An action mask allows nothing: every entry is false.")
        return features, mask


def _concatenate(*arrays: Array) -> Array:
    return np.concatenate(arrays)


def _extract_column(rows: list[Any], path: tuple[str | int, ...], requires_integers: bool) -> Array:
    name = "observation" + "".join(f"[{key!r}]" for key in path)
    try:
        for key in path:
            rows = [row[key] for row in rows]
        values = np.array(rows)
    except KeyError, IndexError, TypeError:
        raise InputError(f"An observation has no {name}.") from None
    except ValueError:
        raise InputError(f"Every {name} must have one shape.") from None
    if values.dtype.kind not in "biuf" or (
        requires_integers and (values != np.floor(values + 0)).any()
    ):
        expected = "whole numbers" if requires_integers else "numbers"
        raise InputError(f"{name} must hold {expected} only.")
    return values
