"""The driver's pool of forked rollout workers."""

import multiprocessing
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.util import register_after_fork

from simyard.cluster.execution.restart_policy import RestartPolicy
from simyard.cluster.execution.sim_actor import SimActor
from simyard.cluster.forked.process import ForkedProcess
from simyard.cluster.runtime.serialization import SerializedObject


class ForkedWorkerPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.restart_policy = RestartPolicy()
        self.processes: dict[int, ForkedProcess] = {}

    def start_worker(self, slot: int, worker_spec: SerializedObject | None = None) -> Connection:
        """Fork the worker of `slot`, replacing any other. Return its connection for a learner."""
        if slot in self.processes:
            self.processes[slot].close()
        learner_end, worker_end = multiprocessing.Pipe()
        # With a copy of the learner's end, a worker would block on a write to a dead learner.
        register_after_fork(learner_end, Connection.close)
        make_actor = partial(SimActor, self.get_slot_name(slot), worker_spec)
        self.processes[slot] = ForkedProcess(make_actor, [worker_end])
        return learner_end

    def record_loss(
        self, slot: int, completed_count: int = 0, overdue_seconds: float | None = None
    ) -> None:
        """Count a worker that died, or that has hung for `overdue_seconds`."""
        if overdue_seconds:
            advice = "if it was only slow, raise cluster.patience."
            reason = f"did not respond for {overdue_seconds:.0f} s: {advice}"
        else:
            reason = self.processes[slot].describe_exit()
        self.restart_policy.record_failure(
            self.get_slot_name(slot), reason, completed_count, is_hung=bool(overdue_seconds)
        )

    @staticmethod
    def get_slot_name(slot: int) -> str:
        return f"rollout worker {slot}"

    def close(self) -> None:
        for process in self.processes.values():
            process.close()
