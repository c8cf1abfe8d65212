"""Starting subprocesses from a process that has initialized JAX."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_fork_warnings() -> Iterator[None]:
    """JAX warns of a deadlock at every fork, even one that is immediately followed by exec."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
        yield
