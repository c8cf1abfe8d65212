"""Redirection of a command's standard output and standard error."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from simyard.sims.common.redaction import redact_text


@contextmanager
def open_result_printer(as_json: bool) -> Iterator[Callable[..., None]]:
    """Yield `print_result(result, *lines)`, which prints `result` as JSON, or else `lines`.

    Standard output is reserved for results. Other output, including that of C code, goes to
    stderr until the process exits, since some environments print during teardown.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as stdout:
        os.dup2(2, 1)

        def print_result(result: object, *lines: str) -> None:
            try:
                output = [json.dumps(result)] if as_json else map(redact_text, lines)
                stdout.writelines(f"{line}\n" for line in output)
                stdout.flush()
            except BrokenPipeError:  # The reader, such as `head`, exited. The command succeeded.
                redirect_to_devnull(stdout.fileno())

        yield print_result


def redirect_to_devnull(descriptor: int) -> None:
    """Point `descriptor` at the null device, so that later flushes cannot fail."""
    os.dup2(devnull := os.open(os.devnull, os.O_WRONLY), descriptor)
    os.close(devnull)
