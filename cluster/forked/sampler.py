"""Synchronous sampling from forked rollout workers. It runs in the learner's process."""

import pickle
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection

from simyard.cluster.execution.sim_actor import EnvAssignment
from simyard.cluster.execution.timeout_policy import TimeoutPolicy
from simyard.cluster.forked.process import Client, ProcessLostError
from simyard.controllers.learning.rollout.batching import TrainBatch, concatenate_fragments
from simyard.controllers.learning.rollout.collector import Fragment
from simyard.controllers.policies.network import Weights
from simyard.sims.common.errors import RunError


class WorkerLostError(RunError):
    """Its arguments are the slot, its response count, and the seconds that it has hung, or None."""


class _WorkerChannel:
    """A thread makes one rollout worker's calls, so that they overlap learning."""

    def __init__(
        self, connection: Connection, assignment: EnvAssignment, timeout_policy: TimeoutPolicy
    ) -> None:
        self.futures: deque[Future[Fragment]] = deque()
        self.response_count = 0
        self._client = Client(connection)
        self._assignment = assignment
        self._timeout_policy = timeout_policy
        self._thread = ThreadPoolExecutor(1)
        self._send_time: float | None = None

    def request_fragment(self, pickled_weights: bytes) -> None:
        self.futures.append(self._thread.submit(self._sample_fragment, pickled_weights))

    def get_overdue_seconds(self) -> float | None:
        """Return the duration of the current call, if it has timed out."""
        num_envs = len(self._assignment.env_indices)
        send_time = self._send_time
        is_starting = not self.response_count
        if send_time and self._timeout_policy.is_overdue(send_time, num_envs, is_starting):
            return time.monotonic() - send_time
        return None

    def _sample_fragment(self, pickled_weights: bytes) -> Fragment:
        self._send_time = send_time = time.monotonic()
        fragment: Fragment = self._client.call_method(
            "sample_fragment", self._assignment, pickled_weights, None
        )
        self._send_time = None
        timings = fragment.timings
        rollout_seconds = timings["simulate_seconds"] + timings["act_seconds"]
        self._timeout_policy.record_duration(rollout_seconds, len(self._assignment.env_indices))
        if self.response_count:
            timings["transfer_seconds"] = max(time.monotonic() - send_time - rollout_seconds, 0)
        else:
            fragment = fragment._replace(experience=fragment.experience.mark_discontinuity())
        self.response_count += 1
        return fragment


class ForkedSampler:
    """Builds each train batch from exactly one fragment per worker."""

    def __init__(self, timeout_policy: TimeoutPolicy) -> None:
        self._timeout_policy = timeout_policy
        self._channels: dict[int, _WorkerChannel] = {}
        self._requests: deque[tuple[bytes, int]] = deque()  # Pickled weights, and their version
        self._batch_count = 0

    def connect_worker(self, slot: int, assignment: EnvAssignment, connection: Connection) -> None:
        """Add or replace the worker in `slot`, and send it the outstanding requests."""
        channel = _WorkerChannel(connection, assignment, self._timeout_policy)
        self._channels[slot] = channel
        for pickled_weights, _ in self._requests:
            channel.request_fragment(pickled_weights)

    def request_batches(self, weights: Weights, num_updates: int) -> None:
        for _ in range(num_updates):
            pickled_weights = pickle.dumps(weights, pickle.HIGHEST_PROTOCOL)
            self._requests.append((pickled_weights, self._batch_count))
            for channel in self._channels.values():
                channel.request_fragment(pickled_weights)

    def receive_batch(self, timeout: float) -> TrainBatch | None:
        """Raise `WorkerLostError` if a worker must be replaced before the next call."""
        channels = self._channels.values()
        is_incomplete = wait([channel.futures[0] for channel in channels], timeout).not_done
        for slot, channel in self._channels.items():
            future = channel.futures[0]
            if not future.done():
                if overdue_seconds := channel.get_overdue_seconds():
                    raise WorkerLostError(slot, channel.response_count, overdue_seconds)
            elif isinstance(error := future.exception(), ProcessLostError):
                raise WorkerLostError(slot, channel.response_count, None)
            elif error:
                raise error
        if is_incomplete:
            return None
        policy_lag = self._batch_count - self._requests.popleft()[1]
        self._batch_count += 1
        fragments = [channel.futures.popleft().result() for channel in channels]
        return concatenate_fragments(fragments, policy_lag)
