"""Connecting to a cluster's dashboard port, which is also reachable from outside the cluster."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from simyard.cluster.runtime.connection import TOKEN_HINT, check_reachable
from simyard.cluster.runtime.ray_internals import resolve_dashboard_url
from simyard.sims.common.errors import InputError, RunError

_DEFAULT_PORT = 8265
_ADDRESS_VARIABLE = "RAY_API_SERVER_ADDRESS"


@contextmanager
def connect_to_dashboard(address: str | None) -> Iterator[JobSubmissionClient]:
    """Yield a client. `address` is the dashboard URL, or the HOST:PORT of `train --address`."""
    logging.getLogger("ray").setLevel(logging.WARNING)
    for logger_name in ("ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)  # These have their own levels.
    address = address or os.environ.get(_ADDRESS_VARIABLE) or os.environ.get("RAY_ADDRESS")
    url = address or f"http://127.0.0.1:{_DEFAULT_PORT}"
    try:
        if url.endswith(f":{_DEFAULT_PORT}") and "://" not in url:
            url = f"http://{url}"
        if "://" not in url:
            check_reachable(url)
            url = resolve_dashboard_url(url)
        if urlsplit(url).scheme not in ("http", "https"):
            raise InputError(
                f"--address expects a dashboard URL, such as http://HOST:{_DEFAULT_PORT}."
            )
        # In Ray, environment variables take precedence over the argument.
        os.environ[_ADDRESS_VARIABLE] = url = url.rstrip("/")
        client = JobSubmissionClient(url)
        client.list_jobs()  # Verifies the token, which the constructor's version check does not.
    except AuthenticationError:
        raise InputError(f"Authentication failed at {url}. {TOKEN_HINT}") from None
    except InputError:
        raise
    except OSError, RuntimeError, ValueError:
        raise InputError(
            f"No Ray dashboard responds at {url}. Pass its URL with --address."
        ) from None
    try:
        yield client
    except (ConnectionError, RuntimeError) as error:
        raise RunError(str(error)) from None
