"""Generating the Prometheus and Grafana configuration for a running cluster."""

import os
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from simyard.cluster.monitoring.generated_files import (
    CHECKSUMS_FILE,
    make_conflict_error,
    write_generated_files,
)
from simyard.cluster.runtime.network_guard import get_token_path

_DEPLOY_DIRECTORY = files("simyard.cluster") / "deploy"


def write_configs(directory: Path, dashboard_url: str, prometheus_url: str) -> dict[str, Path]:
    """Write the bundled configs with both URLs filled in. They hold only the token's path."""
    directory = directory.resolve()
    prometheus_config = yaml.safe_load((_DEPLOY_DIRECTORY / "prometheus.yml").read_text())
    (scrape_job,) = prometheus_config["scrape_configs"]
    (discovery,) = scrape_job["http_sd_configs"]
    discovery["url"] = f"{dashboard_url}/api/prometheus/sd"
    token_path, token_texts = _resolve_token(directory)
    for section in (scrape_job, discovery):
        if token_path:
            section["authorization"]["credentials_file"] = str(token_path)
        else:
            del section["authorization"]
    data_source = {
        "name": "Prometheus",
        "type": "prometheus",
        "url": prometheus_url,
        "isDefault": True,
    }
    dashboard_provider = {"name": "simyard", "options": {"path": str(directory / "grafana/boards")}}
    contents: dict[str, Any] = {
        "prometheus.yml": prometheus_config,
        "grafana/datasources/simyard.yml": {"apiVersion": 1, "datasources": [data_source]},
        "grafana/dashboards/simyard.yml": {"apiVersion": 1, "providers": [dashboard_provider]},
    }
    texts = {name: yaml.safe_dump(content, sort_keys=False) for name, content in contents.items()}
    texts["grafana/boards/simyard.json"] = (_DEPLOY_DIRECTORY / "grafana.json").read_text()
    # Prometheus deletes old blocks from its data directory, so that must be simyard's too.
    has_generated_files = (directory / CHECKSUMS_FILE).exists() or (
        directory / "prometheus.yml"
    ).exists()
    if (directory / "data").exists() and not has_generated_files:
        raise make_conflict_error(directory / "data")
    write_generated_files(directory, texts | token_texts, private_names=[".token"])
    return {
        "prometheus_config": directory / "prometheus.yml",
        "grafana_dashboard": directory / "grafana/boards/simyard.json",
        "grafana_provisioning": directory / "grafana",
    }


def _resolve_token(directory: Path) -> tuple[Path | None, dict[str, str]]:
    """Return the token's file, and the files to write for a token from the environment."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return directory / ".token", {".gitignore": "/.token\n/data/\n", ".token": token}
    return get_token_path().resolve() if get_token_path().exists() else None, {}
