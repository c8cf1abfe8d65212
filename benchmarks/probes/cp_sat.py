"""A job shop's best makespan within a time limit, by OR-Tools' CP-SAT on two cores."""

import numpy as np
from ortools.sat.python import cp_model

from simyard.sims.operations.job_shop.instances import load_instance


def compute_makespan(path: str, seconds: float) -> float:
    instance = load_instance(path)
    model = cp_model.CpModel()
    solver = cp_model.CpSolver()
    durations = instance.durations.astype(int)
    horizon = int(durations.sum())
    starts = np.array(
        [[model.new_int_var(0, horizon, "") for _ in job_durations] for job_durations in durations]
    )
    makespan = model.new_int_var(0, horizon, "")
    for job_starts, job_durations in zip(starts, durations.tolist(), strict=True):
        for start, duration, next_start in zip(
            job_starts, job_durations, [*job_starts[1:], makespan], strict=True
        ):
            model.add(start + duration <= next_start)
    for on_machine in (instance.machines == machine for machine in range(durations.shape[1])):
        intervals = zip(starts[on_machine], durations[on_machine].tolist(), strict=True)
        model.add_no_overlap(
            model.new_fixed_size_interval_var(*interval, "") for interval in intervals
        )
    model.minimize(makespan)
    solver.parameters.max_time_in_seconds = seconds
    solver.parameters.num_workers = 2
    solver.solve(model)
    return instance.compute_makespan(np.vectorize(solver.value)(starts))
