"""Scheduling of independent tasks, with retries and speculative execution."""

from collections import deque

from simyard.cluster.execution.timeout_policy import TimeoutPolicy


class TaskScheduler[Worker, Result]:
    """Tracks which worker runs which task. A task's first result is used.

    An actor exits if its simulator hangs, but a suspended process cannot. So an overdue task is
    also run speculatively on an idle worker.
    """

    def __init__(self, task_count: int, timeout_policy: TimeoutPolicy) -> None:
        self.results: dict[int, Result] = {}
        self._timeout_policy = timeout_policy
        self._queued = deque(range(task_count))
        self._running: dict[Worker, tuple[int, float]] = {}  # Task index and start time

    def assign_task(self, worker: Worker) -> int | None:
        """Return the index of the task that `worker` is to start, or None if there is none."""
        if worker in self._running:
            return None
        task_index = self._queued.popleft() if self._queued else self._find_overdue_task()
        if task_index is not None:
            self._running[worker] = task_index, self._timeout_policy.clock()
        return task_index

    def record_result(self, worker: Worker, result: Result) -> None:
        task_index, start_time = self._running.pop(worker)
        self.results.setdefault(task_index, result)
        self._timeout_policy.record_duration(self._timeout_policy.clock() - start_time)

    def record_loss(self, worker: Worker) -> None:
        """Retry `worker`'s task next, unless another copy of it has finished or is running."""
        task_index, _ = self._running.pop(worker)
        if task_index not in self.results and task_index not in dict(self._running.values()):
            self._queued.appendleft(task_index)

    def _find_overdue_task(self) -> int | None:
        latest_start_times = dict(self._running.values())
        for task_index, start_time in latest_start_times.items():
            if task_index not in self.results and self._timeout_policy.is_overdue(start_time):
                return task_index
        return None
