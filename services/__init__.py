"""The public API, `simyard.services`. Importing it registers simyard's tasks with Gymnasium.

A keyword has the meaning of the command-line flag of the same name, and None selects its default.
Invalid input raises `InputError`, and a failed run raises `RunError`. The common parameters are:

- `task`: a name from `simyard list`, a Gymnasium id, `module:Id-v0`, a `World` subclass, a
  `finite_model`, or a function or class that builds an environment.
- `agent`: a built-in agent's name, a run directory, a policy file, a `Planner` subclass, or an
  object with `reset(seeds)` and `act(observations)`.
- `algo`: a name from `simyard list`, or your own algorithm as `module:Class` or as a class.
- `settings`: what `--set` takes, such as `{"algo.epochs": 4}`. It overrides `config`, a TOML file.
- `workers`: the number of rollout workers. With 0, everything runs in this process, without Ray.
- `address`: a running Ray cluster's HOST:PORT, or `auto`.
- `progress`: whether to show progress on standard error.
"""

import lazy_loader

from simyard.services.tasks.registry import register_with_gymnasium
from simyard.sims.common.errors import InputError as InputError
from simyard.sims.common.errors import RunError as RunError

# __init__.pyi lists the exports. Each is imported on first use, which keeps `simyard --help` and
# `load_policy` light.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

register_with_gymnasium()
