"""The optimizer's checkpoint keys follow Optax's state layout, but are part of the stored format.

If an Optax release fails this test, `JaxLearner` must map its new layout to these keys.
"""

from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pytest

from simyard.controllers.learning.common.communicator import Communicator
from simyard.controllers.learning.common.jax_learner import JaxLearner
from simyard.controllers.learning.common.optimizers import make_optimizer

ADAM_KEYS = {
    "optimiser.1.0.count",
    "optimiser.1.0.mu.actor/0/weight",
    "optimiser.1.0.mu.actor/1/weight",
    "optimiser.1.0.nu.actor/0/weight",
    "optimiser.1.0.nu.actor/1/weight",
}
MUON_KEYS = {
    "optimiser.1.inner_states.adam.inner_state.0.count",
    "optimiser.1.inner_states.adam.inner_state.0.mu.actor/1/weight",
    "optimiser.1.inner_states.adam.inner_state.0.nu.actor/1/weight",
    "optimiser.1.inner_states.muon.inner_state.0.count",
    "optimiser.1.inner_states.muon.inner_state.0.mu.actor/0/weight",
    "optimiser.1.inner_states.muon.inner_state.0.ns_coeffs",
}


class OptimizerOnlyState(NamedTuple):
    optimizer_state: Any


class OptimizerOnlyLearner(JaxLearner):
    stored_keys: ClassVar = {}

    def _compute_update(self, experience, update_index, progress):
        return *self._state_and_stats, {}


@pytest.mark.parametrize(("kind", "expected"), [("adam", ADAM_KEYS), ("muon", MUON_KEYS)])
def test_optimizer_checkpoint_keys(kind, expected):
    network = dict.fromkeys(["actor/0/weight", "actor/1/weight"], np.ones((2, 2), np.float32))
    state = OptimizerOnlyState(make_optimizer(kind, 1.0, 0.1).init(network))
    rollout_spec = SimpleNamespace(policy_spec=SimpleNamespace(normalized_size=2))
    learner = OptimizerOnlyLearner(rollout_spec, Communicator(), lambda: state)
    assert {key for key in learner.get_state() if key.startswith("optimiser")} == expected
