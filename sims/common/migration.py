"""Upgrading the content of older files to the current format, in memory, as they are loaded.

Serializers read only the current format. These cases need more than the file's own content, and
so are handled where that is available:

- A format-1 replay buffer's features are split by the observation spec (`off_policy.replay`).
- A format-1 robot digest is compared with one computed from the URDF (`sims.arm.importer.legacy`).
"""

from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from simyard.sims.common.arrays import Array
from simyard.sims.common.redaction import redact_secrets

if TYPE_CHECKING:
    from pydantic import BaseModel


def migrate_arrays(arrays: dict[str, Array], header: dict[str, Any]) -> None:
    """Upgrade a format-1 safetensors file in place. Its header's keys identify what it holds."""
    if "observations" in header:
        _migrate_policy(arrays, header)
    elif "counters" in header:
        _migrate_checkpoint(arrays, header)
    elif "joints" in header:
        _migrate_robot(arrays, header)


def migrate_run_record(record: dict[str, Any]) -> None:
    """Upgrade a run.json in place. Its secrets stay, since the run's task may need them."""
    if record["format"] == 1:
        record.setdefault("files", {})
        record.setdefault("command", None)
        match record:
            # The keys identify the arm's settings, which a user's own world may inherit.
            case {"config": {"task": {"robot": _, "xacro_args": _, "mass_spread": _} as task}}:
                task.setdefault("engine", "pybullet")
                if task.get("obstacles"):
                    task.setdefault("avoidance", False)


def migrate_run_config(
    config: dict[str, Any], algo_settings_class: type[BaseModel] | None
) -> dict[str, Any]:
    """Return a run's `config` as this release would have stored it, for comparison on resume.

    A setting that a later release added takes its field's default, which preserves behavior.
    Format 1 stored secrets, which must not count as a change once they are redacted.
    """
    fields = algo_settings_class.model_fields if algo_settings_class else {}
    defaults = {key: field.default for key, field in fields.items() if not field.is_required()}
    if "encoder" in defaults:  # The exception: format 1 flattened images.
        defaults["encoder"] = "none"
    return {**config, "task": redact_secrets(config["task"]), "algo": defaults | config["algo"]}


def migrate_sweep_record(record: dict[str, Any]) -> None:
    """Upgrade a sweep.json in place. Format 1 stored secrets as they were passed."""
    if record["format"] == 1:
        record.setdefault("latest", list(record["entries"])[-1:])
        for entry in record["entries"].values():
            entry["settings"] = redact_secrets(entry["settings"])
            entry["fixed"] = redact_secrets(entry["fixed"])


def _migrate_policy(weights: dict[str, Array], header: dict[str, Any]) -> None:
    """Format 1 left the policy's type, its distribution's type and its layers implicit."""
    header["observations"].setdefault("dtype", "float32")
    for leaf in header["observations"]["leaves"]:
        leaf.setdefault("counts", [])
        leaf.setdefault("starts", [])

    actions = header["actions"]
    if "counts" in actions:
        actions["type"] = "discretized_box" if "low" in actions else "categorical"
    else:
        actions["type"] = "tanh_gaussian" if actions.pop("squashed", False) else "gaussian"
        actions.setdefault("scale", None)

    afterstates = header.setdefault("afterstates", None)
    activation = header.pop("activation", "tanh")
    if header.pop("linear", False):
        header["type"] = "linear"
        header["network"] = None
    else:
        bias_keys = takewhile(weights.__contains__, (f"actor/{index}/bias" for index in count()))
        hidden = [len(weights[key]) for key in bias_keys][:-1]
        header["type"] = "afterstate" if afterstates else "neural"
        header["network"] = {"type": "mlp", "hidden": hidden, "activation": activation}


def _migrate_checkpoint(arrays: dict[str, Array], header: dict[str, Any]) -> None:
    """Add the counters and learner state that format 1 lacks, at their initial values."""
    header["counters"].setdefault("restarts", 0)
    header.setdefault("interface", None)  # The policy spec was only in the policy files.
    if "learner:variance" in arrays:
        arrays.setdefault("learner:is_float64", np.asarray(False))
    if "learner:value_scale.mean" in arrays:
        arrays.setdefault("learner:max_reward", np.zeros((), np.float32))


def _migrate_robot(arrays: dict[str, Array], header: dict[str, Any]) -> None:
    """Format 1 has only serial chains, with no armature or gripper. Its digest is the XML's."""
    body_count = len(arrays["chain/axes"])
    arrays.setdefault("chain/parents", np.arange(body_count))
    arrays.setdefault("chain/tool_frame", np.asarray(body_count))
    arrays.setdefault("drives/armature", np.zeros_like(arrays["drives/damping"]))
    header.setdefault("urdf_digest", header["digest"])
    header.setdefault("gripper", None)
    header.setdefault("gripper_error", "the run's copy of it predates grippers")
    header.setdefault("gripper_file", None)
