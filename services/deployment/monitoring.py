"""Prometheus and Grafana setup for a running cluster."""

import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from simyard.cluster.jobs.dashboard import connect_to_dashboard
from simyard.cluster.monitoring.configs import write_configs
from simyard.services.deployment.ports import check_port_and_get_url
from simyard.sims.common.errors import InputError, RunError

_HOST = "127.0.0.1"


def run_monitoring(
    address: str | None,
    out: Path,
    port: int,
    start: bool,
    on_ready: Callable[[dict[str, str | None]], object],
) -> None:
    """Write the config files, call `on_ready`, then run Prometheus if it is installed."""
    with connect_to_dashboard(address) as client:
        dashboard_url = client.get_address()
    executable = shutil.which("prometheus") if start else None
    prometheus_url = check_port_and_get_url(_HOST, port) if executable else f"http://{_HOST}:{port}"
    try:
        files = write_configs(out.expanduser(), dashboard_url, prometheus_url)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
    on_ready(
        {
            **{key: str(value) for key, value in files.items()},
            "prometheus": executable and prometheus_url,
        }
    )
    if not executable:
        return
    options = {
        "config.file": files["prometheus_config"],
        "storage.tsdb.path": files["prometheus_config"].with_name("data"),
        "web.listen-address": f"{_HOST}:{port}",
        "log.level": "warn",
    }
    with subprocess.Popen(
        [executable, *(f"--{key}={value}" for key, value in options.items())]
    ) as server:
        try:
            server.wait()
        finally:
            server.terminate()
    raise RunError(f"Prometheus exited with code {server.returncode}. See its log above.")
