"""HTTP serving of a trained policy."""

from collections.abc import Callable
from functools import partial

from simyard.controllers.policies.policy import require_standalone
from simyard.services.agents.resolution import load_policy
from simyard.services.config.loader import PathLike
from simyard.services.config.plugins import require_extra
from simyard.services.deployment.datasheet import build_datasheet
from simyard.services.deployment.endpoint import Endpoint
from simyard.services.deployment.ports import check_port_and_get_url
from simyard.services.runs.object_store import fetch_policy_path
from simyard.services.tasks.instance import TaskLike
from simyard.sims.common.errors import InputError

_MAX_REPLICAS = 64


def serve(
    run: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    replicas: int = 1,
    task: TaskLike | None = None,
    ready: Callable[[str], object] = print,
) -> None:
    """Serve until interrupted. `ready` is called with the URL once the server accepts requests."""
    require_extra("serve", "starlette", "fastapi", "uvicorn")
    from simyard.cluster.serve import serve_until_interrupted

    if not 1 <= replicas <= _MAX_REPLICAS:
        raise InputError(f"--replicas must be from 1 to {_MAX_REPLICAS}, got {replicas}.")
    path = fetch_policy_path(run)
    policy = require_standalone(load_policy(path), "served")
    endpoint = Endpoint(policy, build_datasheet(path, policy, task))
    url = check_port_and_get_url(host, port)
    serve_until_interrupted(endpoint, host, port, replicas, partial(ready, url))
