"""Synchronous and asynchronous sampling from a learner's rollout workers.

Fragments go straight from the rollout workers to the learner, bypassing the driver.
"""

import time
from collections import deque

from simyard.cluster.training.worker_client import VersionedWeights, WorkerClient, WorkerConnection
from simyard.controllers.learning.rollout.batching import (
    FragmentQueue,
    TrainBatch,
    concatenate_fragments,
)
from simyard.controllers.policies.network import Weights

_MAX_REQUESTS_IN_FLIGHT = 2  # Per worker
_STRAGGLER_THRESHOLD = 1.5  # Rollout duration, in update periods


class SyncSampler:
    """Builds each train batch from exactly one fragment per worker."""

    def __init__(self, client: WorkerClient, rollout_length: int) -> None:
        self._client = client
        self._rollout_length = rollout_length
        self._requested_weights: deque[VersionedWeights] = deque()
        self._batch_count = 0

    def request_batches(self, weights: Weights, num_updates: int) -> None:
        self._requested_weights.extend([VersionedWeights(weights, self._batch_count)] * num_updates)
        self._send_requests(self._client.connections)

    def receive_batch(self, timeout: float) -> TrainBatch | None:
        deadline = time.monotonic() + timeout
        while True:
            self._send_requests(workers := self._client.connections)
            if workers and all(worker.has_response for worker in workers):
                policy_lag = self._batch_count - self._requested_weights.popleft().version
                self._batch_count += 1
                return concatenate_fragments(
                    [worker.pop_response()[0] for worker in workers], policy_lag
                )
            if not self._client.wait_for_event(deadline):
                return None

    def _send_requests(self, workers: list[WorkerConnection]) -> None:
        """Send each worker the outstanding requests that it lacks; a new worker lacks all."""
        for worker in workers:
            while len(worker.requests) < len(self._requested_weights):
                weights = self._requested_weights[len(worker.requests)]
                self._client.request_rollout(worker, weights, self._rollout_length)


class AsyncSampler:
    """Builds each train batch from fragments in order of arrival.

    A straggler is asked for fewer steps, so that its policy lag matches the other workers'. A
    worker gets a new request only once a fragment is consumed, so none outruns a slow learner.
    """

    def __init__(
        self, client: WorkerClient, rollout_length: int, num_envs: int, max_lag: int
    ) -> None:
        self._client = client
        self._rollout_length = rollout_length
        self._num_envs = num_envs
        self._buffer = FragmentQueue(rollout_length, num_envs, max_lag)
        self._latest_weights = VersionedWeights({}, 0)

    def request_batches(self, weights: Weights, num_updates: int) -> None:
        self._latest_weights = VersionedWeights(weights, self._buffer.version)
        if num_updates:
            self._send_requests()

    def receive_batch(self, timeout: float) -> TrainBatch | None:
        deadline = time.monotonic() + timeout
        while True:
            while not self._buffer.has_batch and (
                ready := [worker for worker in self._client.connections if worker.has_response]
            ):
                earliest = min(ready, key=lambda worker: worker.requests[0].response_time)
                self._buffer.add_fragment(*earliest.pop_response())
            if self._buffer.has_batch:
                return self._buffer.pop_batch()
            self._send_requests()
            if not self._client.wait_for_event(deadline):
                return None

    def _send_requests(self) -> None:
        workers = self._client.connections
        idle_workers = [
            worker for worker in workers if len(worker.requests) < _MAX_REQUESTS_IN_FLIGHT
        ]
        if not idle_workers:
            return
        env_rollouts_per_second = sum(
            len(worker.assignment.env_indices) / worker.rollout_seconds
            for worker in workers
            if worker.rollout_seconds
        )
        for worker in idle_workers:
            update_periods = worker.rollout_seconds * env_rollouts_per_second / self._num_envs
            num_steps = self._rollout_length
            if update_periods > _STRAGGLER_THRESHOLD:
                num_steps = max(int(self._rollout_length / update_periods), 1)
            while len(worker.requests) < _MAX_REQUESTS_IN_FLIGHT:
                self._client.request_rollout(worker, self._latest_weights, num_steps)
