"""Loading user-defined classes and modules by import path."""

import traceback
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from simyard.cluster.runtime.import_guard import allow_import
from simyard.sims.common.errors import InputError, RunError


def import_user_module(module_name: str) -> Any:
    if not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(
        ".py"
    ):
        raise InputError(
            f"{module_name!r} is not a module name. For my_code.py, write my_code:Name."
        )
    allow_import(module_name)
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import {module_name!r}: {error}. It must be installed, or in the working "
            "directory."
        ) from None
    except Exception:
        raise RunError(f"Importing {module_name!r} failed:\n\n{traceback.format_exc()}") from None


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise InputError(
            f"`simyard {extra}` needs more packages. In the checkout: pip install '.[{extra}]'"
        )


def get_import_path(plugin: type) -> str:
    return f"{plugin.__module__}:{plugin.__name__}"


def load_class(plugin: str | type, base: type) -> Any:
    """Return `plugin`, a class or a `module:Class` path, as a concrete subclass of `base`.

    An object that is not a subclass of `base` is rejected without being called.
    """
    loaded_class: Any = plugin
    if isinstance(plugin, str):
        module_name, _, class_name = plugin.rpartition(":")
        if not (module_name and class_name.isidentifier()):
            raise InputError(f"{plugin!r} is not of the form module:Class.")
        if (loaded_class := getattr(import_user_module(module_name), class_name, None)) is None:
            raise InputError(f"The module {module_name!r} has no {class_name!r}.")
    if not (isinstance(loaded_class, type) and issubclass(loaded_class, base)):
        raise InputError(f"{plugin!r} is not a subclass of simyard.services.{base.__name__}.")
    if abstract_methods := sorted(getattr(loaded_class, "__abstractmethods__", ())):
        raise InputError(f"{loaded_class.__name__} must define {', '.join(abstract_methods)}.")
    return loaded_class
