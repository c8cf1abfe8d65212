"""Resolving `--algo`: a built-in name, `module:Class`, or a class."""

from simyard.controllers.learning.algorithms import ALGORITHMS, PREDICTION_ALGORITHMS
from simyard.controllers.learning.common.algorithm import Algorithm
from simyard.services.config.plugins import get_import_path, load_class
from simyard.sims.common.errors import make_unknown_name_error

type AlgorithmLike = str | type


def get_algorithm_name(algo: object) -> str:
    """Return the name that a run stores. Only a user's algorithm has a colon in it."""
    name = get_import_path(algo) if isinstance(algo, type) else str(algo)
    return name if ":" in name else name.lower()


def load_algorithm(algo: AlgorithmLike) -> Algorithm:
    """Return the entry of `algo`. It may import a module, so never pass it a stored name."""
    name = get_algorithm_name(algo)
    if ":" in name:
        from simyard.controllers.learning.plugins.base import CustomAlgorithm  # It loads JAX.
        from simyard.controllers.learning.plugins.entry import CustomEntry

        return CustomEntry.from_class(load_class(algo, CustomAlgorithm))
    if name not in ALGORITHMS:
        hint = "Also module:Class."
        if name in PREDICTION_ALGORITHMS:
            hint = f"{name} evaluates an agent's values, in `simyard solve --agent`."
        raise make_unknown_name_error("algorithm", name, ALGORITHMS, hint)
    return ALGORITHMS[name]
