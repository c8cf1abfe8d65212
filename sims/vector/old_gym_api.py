"""Recognize environments that are written for the old Gym API, and name the change they need."""

import linecache
import re
import traceback
from collections.abc import Mapping
from typing import Any

from simyard.sims.common.errors import InputError

_STEP_MESSAGE = (
    "step() uses the four values (observation, reward, done, info). It must return five: "
    "(observation, reward, terminated, truncated, info)"
)
_RESET_ARGUMENTS_MESSAGE = (
    "reset() lacks an argument. It must be reset(self, *, seed=None, options=None)"
)
_RESET_RESULT_MESSAGE = "reset() must return (observation, info), not the observation alone"
_PACKAGE_MESSAGE = (
    "it is built on the `gym` package. Derive it from gymnasium.Env, with gymnasium.spaces, or "
    "wrap it in shimmy's GymV21CompatibilityV0"
)


def reject_old_api_error(error: BaseException) -> None:
    """Raise an `InputError` if the old API caused `error`, in any layer of wrappers.

    Recognizing the exception costs nothing per step, and works across subprocesses.
    """
    message = str(error)
    if re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", message):
        raise _make_error(_RESET_ARGUMENTS_MESSAGE) from None
    if message.startswith("Gym is incompatible with Gymnasium"):
        raise _make_error(_PACKAGE_MESSAGE) from None
    if re.search(r"values to unpack \(expected (5, got 4|4, got 5|4)\)", message):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        lines = linecache.getlines(frame.filename)[(frame.lineno or 1) - 1 : frame.end_lineno]
        # `EnvList` unpacks with zip, and `AsyncVectorEnv` re-raises a subprocess's error.
        unpacks_step = re.search(r"\.step\(|zip\(\*results", "".join(lines))
        if unpacks_step or (frame.name == "_raise_if_errors" and "expected 5" in message):
            raise _make_error(_STEP_MESSAGE) from None


def reject_old_reset_result(result: Any) -> None:
    if not (isinstance(result, tuple | list) and len(result) == 2 and _is_info(result[1])):
        raise _make_error(_RESET_RESULT_MESSAGE)


def reject_old_package(*instances: Any) -> None:
    """Raise an `InputError` if an environment or a space derives from a class of `gym`."""
    for instance in instances:
        if any(base.__module__.partition(".")[0] == "gym" for base in type(instance).__mro__):
            raise _make_error(_PACKAGE_MESSAGE)


def _is_info(value: Any) -> bool:
    """Accept a vector environment's list of infos too, which has its own error message."""
    return isinstance(value, Mapping | list)


def _make_error(cause: str) -> InputError:
    return InputError(f"The environment follows the old Gym API: {cause}.")
