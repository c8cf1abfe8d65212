"""The policy interface: per-environment state, and the header of a policy file."""

import json
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from simyard.controllers.low_level.frozen_policy import FrozenPolicy
from simyard.controllers.policies.distributions import make_distribution
from simyard.controllers.policies.network import MlpSpec, init_weights
from simyard.controllers.policies.observation_spec import ObservationSpec
from simyard.controllers.policies.policy import Policy, PolicySpec
from simyard.controllers.policies.registry import load_policy_file
from simyard.services import InputError, compare, evaluate
from simyard.sims.common.storage import save_arrays


class RecallEnv(gymnasium.Env):
    """Shows a cue only at the reset, and rewards repeating it on the last of 2 to 5 steps."""

    observation_space = spaces.Dict(cue=spaces.Box(0, 3, (1,), np.uint8))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(1, 4)
        self.remaining_steps = self.np_random.integers(2, 6)
        return {"cue": np.array([self.cue], np.uint8)}, {}

    def step(self, action):
        self.remaining_steps -= 1
        terminated = bool(self.remaining_steps == 0)
        reward = float(terminated and action == self.cue)
        return {"cue": np.zeros(1, np.uint8)}, reward, terminated, False, {}


RECALL_SPEC = PolicySpec(
    ObservationSpec.from_space(RecallEnv.observation_space),
    make_distribution(RecallEnv.action_space),
)


class RecallPolicy(Policy):
    """Repeats the first cue since its reset."""

    def get_initial_state(self, num_envs):
        return {"cue": np.zeros(num_envs, int)}

    def compute_actions(self, observations, state):
        assert observations["cue"].dtype == np.uint8
        cue = np.where(state["cue"], state["cue"], observations["cue"][:, 0])
        return cue, {"cue": cue}


class RunningSumPolicy(Policy):
    def get_initial_state(self, num_envs):
        return {"sum": np.zeros((num_envs, 1))}

    def compute_actions(self, observations, state):
        total = state["sum"] + observations
        return total, {"sum": total}


def test_evaluation_keeps_state_within_episodes_and_resets_it_between():
    policy = RecallPolicy(RECALL_SPEC, {})
    for seed in (0, 1):
        result = evaluate(RecallEnv, policy, episodes=40, seed=seed)
        assert result["metrics"]["return"]["mean"] == 1


def test_comparison_labels_a_policy_object():
    result = compare(RecallEnv, [RecallPolicy(RECALL_SPEC, {}), "random"], episodes=4, workers=0)
    assert list(result["agents"]) == ["Policy", "random"]


def test_call_keeps_state_until_reset():
    policy = RecallPolicy(RECALL_SPEC, {})
    assert policy({"cue": np.uint8([2])}) == 2
    assert policy({"cue": np.uint8([3])}) == 2
    policy.reset([0])
    assert policy({"cue": np.uint8([3])}) == 3


def test_low_level_policy_has_state_for_each_plant_and_environment():
    box = spaces.Box(-9, 9, (1,))
    policy_spec = PolicySpec(ObservationSpec.from_space(box), make_distribution(box))
    plant = SimpleNamespace(
        fields=SimpleNamespace(make_space=lambda: box),
        action_space=box,
        observe=lambda: np.ones((3, 1)),
    )
    frozen = FrozenPolicy(RunningSumPolicy(policy_spec, {}), history_length=0)
    bound = frozen.bind_to_plant(plant, 3)
    other = frozen.bind_to_plant(plant, 3)
    bound.act()
    bound.act(np.array([0]))
    bound.reset_state(np.array([2]))
    assert bound.act().ravel().tolist() == [3, 2, 1]
    assert other.act().ravel().tolist() == [1, 1, 1]


def test_header_has_literal_keys():
    header = replace(RECALL_SPEC, network=MlpSpec((8, 4), "relu")).to_json()
    leaf = {"path": ["cue"], "shape": [1], "private": False, "counts": [], "starts": []}
    assert json.loads(json.dumps(header)) == {
        "type": "neural",
        "observations": {
            "leaves": [leaf],
            "masked": False,
            "mask_in_info": False,
            "dtype": "uint8",
        },
        "actions": {
            "type": "categorical",
            "shape": [],
            "dtype": "int64",
            "counts": [4],
            "starts": [0],
        },
        "network": {"type": "mlp", "hidden": [8, 4], "activation": "relu"},
        "afterstates": None,
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "tree"}, "unknown policy type 'tree'"),
        ({"actions": {"type": "beta"}}, "unknown action distribution 'beta'"),
        ({"network": None}, "needs a `network`"),
        ({"network": {"type": "gru"}}, "unknown network"),
        ({"network": MlpSpec((8,), "elu").to_json()}, "unknown network"),
        ({"network": MlpSpec((8, 8)).to_json()}, "hidden sizes"),
        ({"network": MlpSpec((7,)).to_json()}, "hidden sizes"),
    ],
)
def test_inconsistent_header_is_rejected(tmp_path, changes, message):
    header = replace(RECALL_SPEC, network=MlpSpec((8,))).to_json()
    weights = init_weights("actor", (1, 8, 4), 1.0, np.random.default_rng(0))
    save_arrays(tmp_path / "policy", weights, header | changes)
    with pytest.raises(InputError, match=f"is damaged.*{message}"):
        load_policy_file(tmp_path / "policy")
