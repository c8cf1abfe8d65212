"""The error types. The CLI exits with code 2 on an `InputError` and 1 on a `RunError`."""

import difflib
from collections.abc import Iterable

from simyard.sims.common.redaction import redact_text


class _RedactedError(Exception):
    """Its message holds no credentials, even if it quotes a URL or an environment's traceback."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact_text(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(_RedactedError, ValueError):
    """The user's input is invalid. The message names the cause and the valid choices."""


class IncompatibleTaskError(InputError):
    """An agent or a method does not support this kind of task."""


class RequestTooLargeError(InputError):
    """A request exceeds a size limit (HTTP status 413)."""


class UnknownNameError(InputError):
    name = ""


class RunError(_RedactedError, RuntimeError):
    """A run failed. The message is self-contained, since it may come from another process."""


def make_unknown_name_error(
    kind: str,
    name: str,
    choices: Iterable[str],
    hint: str = "",
    unlisted_choices: Iterable[str] = (),
) -> InputError:
    """Return the error for an unknown `name`. `unlisted_choices` are only used as suggestions."""
    choices = list(choices)
    close_matches = difflib.get_close_matches(name, [*choices, *unlisted_choices], n=1, cutoff=0.7)
    suggestion = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    choice_list = ", ".join(choices) or "none"
    message = f"Unknown {kind} {name!r}.{suggestion} Valid choices: {choice_list}. {hint}"
    error = UnknownNameError(message.strip())
    error.name = name
    return error
