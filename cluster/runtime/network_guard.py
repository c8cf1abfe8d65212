"""Starting Ray's processes so that they contact nothing outside the cluster."""

import os
import site
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from simyard.cluster.runtime import ray_internals
from simyard.cluster.runtime.environment import REAL_HOME_VARIABLE
from simyard.sims import get_cache_directory, get_cache_root


def get_token_path() -> Path:
    """Return the token file that Ray reads unless RAY_AUTH_TOKEN is set."""
    return Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")


def make_guarded_environment(home: Path, create_token: bool = True) -> dict[str, str]:
    """Return environment variables that stop Ray's processes from contacting external hosts.

    Even with usage stats off, Ray queries the cloud metadata endpoints unless HOME contains
    ray_bootstrap_config.yaml. So Ray gets a private `home`, and actors restore the real one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {
        "HOME": str(home),
        REAL_HOME_VARIABLE: str(Path.home()),
        # Imports locate their caches before an actor has restored HOME.
        "XDG_CACHE_HOME": str(get_cache_root()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # `ray start` would still report that usage stats are off.
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        # A fragment under 1 MB is cheaper inlined in the actor's reply than in shared memory.
        "RAY_max_direct_call_object_size": "1000000",
        # The learner is on the critical path, so only rollout workers get Ray's low priority.
        "RAY_worker_niceness": "0",
    }
    # Create the token where `ray get-auth-token` looks. If HOME is read-only, it is temporary.
    with suppress(RuntimeError):
        if create_token:
            ray_internals.create_auth_token()
    if get_token_path().exists():
        variables["RAY_AUTH_TOKEN_PATH"] = str(get_token_path())
    return variables


def exec_ray_node(arguments: list[str]) -> NoReturn:
    """Replace this process with `ray start --block`, so that terminating it stops the node."""
    home = get_cache_directory("node")
    home.mkdir(parents=True, exist_ok=True)
    variables = os.environ | make_guarded_environment(home, create_token="--head" in arguments)
    # A job's command finds `python` on the PATH, and this environment may not be activated.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    os.execve(
        sys.executable, [*ray_internals.RAY_COMMAND, "start", "--block", *arguments], variables
    )
