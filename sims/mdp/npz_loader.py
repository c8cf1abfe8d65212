"""Load a finite model from an .npz file."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from scipy import sparse

from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.mdp.finite import FiniteModel
from simyard.sims.mdp.tabulation import finite_model

_CSR_KEYS = ("data", "indices", "indptr")
_VALID_KEYS = (
    "transitions",
    *_CSR_KEYS,
    "rewards",
    "gamma",
    "ends",
    "starts",
    "states",
    "actions",
    "limit",
)
_KEY_ALIASES = {"p": "transitions", "r": "rewards"}


def load_model(path: Path) -> FiniteModel:
    """Load `finite_model`'s arguments from `path`. Sparse transitions are stored as CSR arrays."""
    try:
        with np.load(path) as file:
            arrays: dict[str, Any] = {
                _KEY_ALIASES.get(key.lower(), key.lower()): file[key] for key in file
            }
    except (OSError, ValueError, EOFError, TypeError, BadZipFile) as error:
        raise InputError(f"Cannot read {path} as an .npz file without pickles: {error}") from None
    try:
        for key in arrays.keys() - {*_VALID_KEYS}:
            raise make_unknown_name_error("array", key, _VALID_KEYS)
        if "rewards" not in arrays or not (
            "transitions" in arrays or arrays.keys() >= {*_CSR_KEYS}
        ):
            raise InputError(f"It needs rewards, and either transitions or {', '.join(_CSR_KEYS)}.")
        if "transitions" not in arrays:
            shape = len(arrays["indptr"]) - 1, _count_states(arrays)
            arrays["transitions"] = sparse.csr_array(tuple(map(arrays.pop, _CSR_KEYS)), shape)
            arrays["transitions"].check_format()
        return finite_model(
            **arrays | {key: arrays[key].item() for key in ("gamma", "limit") if key in arrays}
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"In the model {path}: {error}") from None


def _count_states(arrays: dict[str, Any]) -> int:
    """Infer the state count. The CSR arrays omit it: the last states may be unreachable."""
    if "states" in arrays:
        return len(arrays["states"])
    rewards = arrays["rewards"]
    row_count = len(arrays["indptr"]) - 1
    if rewards.ndim > 1 and rewards.size != row_count:  # Same layout as the transitions.
        return int(rewards.shape[-1])
    min_state_count = int(arrays["indices"].max()) + 1
    if rewards.ndim != 2 or (
        min_state_count != len(rewards)
        and row_count % min_state_count == 0
        and rewards.shape[1] in (1, min_state_count)
    ):
        raise InputError(
            f"Rewards of shape {rewards.shape} leave the number of states ambiguous. Save them "
            "as [states, actions], or add the state labels as `states`."
        )
    return len(rewards)
