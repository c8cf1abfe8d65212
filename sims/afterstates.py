"""Afterstates: the deterministic result of an action, before chance or an opponent acts."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces

from simyard.sims.common.arrays import Array
from simyard.sims.common.errors import IncompatibleTaskError, InputError
from simyard.sims.common.storage import convert_lists_to_tuples

_BUILT_IN_PREFIX = "simyard.sims."
# A policy file's `kind`, after the prefix: the class, and the stored key of each constructor
# argument in order. Kinds and keys are part of the file format, and stay when a class is renamed.
_BUILT_IN_KINDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "games.positions:Positions": (
        "simyard.sims.games.backgammon_afterstates:BackgammonAfterstates",
        (),
    ),
    "games.tic_tac_toe:Marks": (
        "simyard.sims.games.tic_tac_toe:TicTacToeAfterstates",
        ("symmetries",),
    ),
    "operations.assignments:Assignments": (
        "simyard.sims.operations.channels.afterstates:ChannelAfterstates",
        ("side", "channels"),
    ),
    "operations.broker.world:Holdings": (
        "simyard.sims.operations.broker.task:BrokerAfterstates",
        ("window", "commission"),
    ),
    "operations.job_shop.dispatching:Dispatches": (
        "simyard.sims.operations.job_shop.afterstates:JobShopAfterstates",
        ("jobs", "machines"),
    ),
    "operations.line_states:LineStates": (
        "simyard.sims.operations.transfer_line.afterstates:TransferLineAfterstates",
        ("machines", "capacity"),
    ),
    "operations.shipments:Shipments": (
        "simyard.sims.operations.inventory.afterstates:InventoryAfterstates",
        ("stores", "store_delay", "warehouse_delay", "demand_mean", "demand_deviation"),
    ),
}
_CLASS_PATH_BY_KIND = {_BUILT_IN_PREFIX + k: path for k, (path, _) in _BUILT_IN_KINDS.items()}
_STORED_KEYS_BY_KIND = {_BUILT_IN_PREFIX + k: keys for k, (_, keys) in _BUILT_IN_KINDS.items()}
_KIND_BY_CLASS_PATH = {path: kind for kind, path in _CLASS_PATH_BY_KIND.items()}


class Candidates(NamedTuple):
    """The candidate actions of a batch of observations, one a row."""

    offsets: Array
    """[batch + 1]. Observation `k` has the rows `offsets[k]:offsets[k + 1]`, at least one."""
    features: Array
    """float32 [rows, size]."""
    rewards: Array
    """The part of each candidate's reward that is deterministic."""
    terminal: Array
    """Whether each candidate ends the episode with no further reward."""
    actions: Array

    @property
    def observation_indices(self) -> Array:
        """The index of each row's observation."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


@dataclass(frozen=True)
class Afterstates(ABC):
    """Enumerates a task's afterstates. Fields hold JSON values, which policy files store."""

    kind: str = field(init=False, default="")
    """The type tag in policy files: `module:Class` for a user's class."""
    size: ClassVar[int]
    """The number of features of a candidate. A subclass may make it a property."""
    alternating: ClassVar[bool] = False
    """Whether two players alternate. Observations and features are then relative to the mover."""
    history: ClassVar[int] = 0
    """The number of leading features that are a time series, newest first.

    A model network forecasts the series.
    """

    encoding_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that change the meaning of the features, and so must match those of training."""

    def __post_init__(self) -> None:
        class_path = f"{type(self).__module__}:{type(self).__qualname__}"
        object.__setattr__(self, "kind", _KIND_BY_CLASS_PATH.get(class_path, class_path))

    def to_json(self) -> dict[str, Any]:
        """Return the `afterstates` entry of a policy header. A user's class stores field names."""
        names = [entry.name for entry in fields(self) if entry.init]
        keys = _STORED_KEYS_BY_KIND.get(self.kind, names)
        stored = {key: getattr(self, name) for key, name in zip(keys, names, strict=True)}
        return {"kind": self.kind, **stored}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Afterstates:
        """Invert `to_json`. A file cannot trigger an import outside the built-in tasks."""
        values = convert_lists_to_tuples(data)
        kind = str(values.pop("kind", ""))
        module, _, qualified_name = _CLASS_PATH_BY_KIND.get(kind, kind).partition(":")
        if not (module.startswith(_BUILT_IN_PREFIX) or module in sys.modules):
            raise InputError(
                f"This policy uses the afterstate class {kind}. Import {module} before loading it."
            )
        try:
            target: Any = import_module(module)
            for name in qualified_name.split("."):
                target = vars(target)[name]  # Unlike getattr, this triggers no lazy import.
            if issubclass(target, Afterstates):
                arguments = [values.pop(key) for key in _STORED_KEYS_BY_KIND.get(kind, ())]
                afterstates: Afterstates = target(*arguments, **values)
                return afterstates
        except ImportError, KeyError, TypeError:
            pass
        raise InputError(f"This policy is damaged: cannot construct afterstates of kind {kind}.")

    def has_same_encoding(self, other: Afterstates) -> bool:
        """Return whether a network trained on either can score the other's candidates."""
        names = "kind", "size", *self.encoding_fields
        return all(getattr(self, name) == getattr(other, name, None) for name in names)

    @property
    @abstractmethod
    def space(self) -> spaces.Dict:
        """The observation space that `candidates` reads."""

    @abstractmethod
    def candidates(self, observations: Any) -> Candidates:
        """Return the candidate actions of each observation, with their afterstate features."""

    def following(self, observations: Any, actions: Array) -> tuple[Any, Array]:
        """Return the k successors of each observation-action pair, and their k probabilities."""
        raise IncompatibleTaskError(
            "This task has too many stochastic outcomes for lookahead search."
        )

    def validate_observations(self, observations: Any) -> Any:
        """Return an external batch cast to `space`. Compiled code has no bounds checks."""
        batch = {}
        for key, space in self.space.items():
            values = np.asarray(observations[key])
            with np.errstate(invalid="ignore"):
                batch[key] = converted = values.astype(space.dtype)
            is_exact = converted.dtype.kind == "f" or (converted == values).all()
            if not (is_exact and all(map(space.contains, converted))):
                raise InputError(f"The observation[{key!r}] is outside its space, {space}.")
        return batch
