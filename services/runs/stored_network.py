"""Importing the `algo.network` that a stored run names, under the rules for `task.controller`."""

import shlex
from dataclasses import replace
from pathlib import Path

from simyard.controllers.policies.encoders import Network
from simyard.controllers.policies.policy import Policy
from simyard.controllers.policies.registry import load_policy_file, make_policy
from simyard.services.config.plugins import load_class
from simyard.services.runs.directory import RunDirectory
from simyard.services.runs.stored_settings import StoredSettingError, check_stored_class

NETWORK_FINGERPRINT_KEY = "network_fingerprint"


def load_stored_network(name: str, run: RunDirectory) -> type[Network]:
    """Return the class `name`, unless importing it could run code that came with `run`."""
    record = run.load_record() if run.record_file.exists() else {}
    if reason := check_stored_class(name, run.path, record.get(NETWORK_FINGERPRINT_KEY)):
        raise StoredSettingError(
            f"The run's algo.network names {name!r}, which {reason}. simyard executes nothing "
            "that came with a run.\nIf you trust it, copy its module into your project, or pass "
            f"--set {shlex.quote(f'algo.network={name}')} to train or eval."
        )
    network_class: type[Network] = load_class(name, Network)
    return network_class


def load_policy_with_network(path: Path, network: str | type[Network] | None = None) -> Policy:
    """Load a policy file. `network` is the user's own choice, which replaces a stored name."""
    policy = load_policy_file(path)
    if not (name := policy.policy_spec.network_name):
        return policy
    run = RunDirectory(path.parent)
    network_class = load_class(network, Network) if network else load_stored_network(name, run)
    policy_spec = replace(policy.policy_spec, network_class=network_class)
    policy_spec.architecture.encoder.check_weights(policy.weights)
    return make_policy(policy_spec, policy.weights)
