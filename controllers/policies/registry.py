"""Constructing the policy that a `PolicySpec` or a policy file describes."""

from pathlib import Path

from simyard.controllers.policies.afterstate import AfterstatePolicy
from simyard.controllers.policies.linear import LinearPolicy
from simyard.controllers.policies.network import Weights
from simyard.controllers.policies.neural import NeuralPolicy
from simyard.controllers.policies.policy import Policy, PolicySpec
from simyard.sims.common.errors import InputError
from simyard.sims.common.storage import load_arrays, wrap_format_errors

POLICY_CLASSES: dict[str, type[Policy]] = {
    "neural": NeuralPolicy,
    "linear": LinearPolicy,
    "afterstate": AfterstatePolicy,
}
"""The keys are stored in policy files."""


def make_policy(policy_spec: PolicySpec, weights: Weights) -> Policy:
    if policy_spec.policy_type not in POLICY_CLASSES:
        raise ValueError(f"unknown policy type {policy_spec.policy_type!r}")
    return POLICY_CLASSES[policy_spec.policy_type](policy_spec, weights)


def load_policy_file(path: Path) -> Policy:
    weights, header = load_arrays(path)
    if "observations" not in header:
        raise InputError(f"{path} is not a policy. Pass the run directory that contains it.")
    with wrap_format_errors(path):
        return make_policy(PolicySpec.from_json(header), weights)
