"""Batches of MuJoCo simulations that raise on divergence, and are never silently reset."""

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from simyard.sims.common.arrays import Array, is_finite
from simyard.sims.physics.divergence import DivergenceError


def make_batch(model: mujoco.MjModel, count: int) -> Batch:
    """Return `count` simulations of `model` on one thread, since each worker has its own core."""
    log_config = mujoco.MjLogConfig.get()
    log_config.logto_file = False  # The default is MUJOCO_LOG.TXT in the working directory.
    log_config.set()
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET
    return Batch(model, count, nthread=1)


def step_batch(
    batch: Batch,
    ids: Array | None = None,
    nstep: int = 1,
    stage: int = mujoco.mjtStage.mjSTAGE_NONE.value,
) -> None:
    """Call `batch.step`. Raise a `DivergenceError` if a simulation fails, warns or overflows."""
    try:
        batch.step(ids, nstep, stage)
    except SimulationError as error:
        index = int(error.ids[0])
        raise DivergenceError(index, batch.error(index)) from None
    if np.count_nonzero(batch.warning):
        index, warning = np.argwhere(batch.warning[..., 1])[0].tolist()
        reason = mujoco.mju_warningText(warning, int(batch.warning[index, warning, 0]))
        batch.warning[:] = 0
        raise DivergenceError(index, reason)
    # MuJoCo checks the state before each substep, so nothing has checked the last one's result.
    if not is_finite(batch.state):
        index = int(np.argmin(np.isfinite(batch.state).all(axis=1)))
        raise DivergenceError(index, "Its state has a NaN or an infinite value.")
