"""Downloading a directory through the dashboard leaves no copy on the head."""

import random
from pathlib import Path

import pytest
import ray

from simyard.cluster.jobs.client import open_job_client
from simyard.cluster.runtime.session import open_session
from simyard.sims.common.errors import RunError


@pytest.mark.long
def test_fetch_leaves_no_copy_on_the_head(tmp_path, monkeypatch):
    content = random.Random(0).randbytes(8 * 2**20)
    run_directory = tmp_path / "it's $(a) größe"
    run_directory.mkdir()
    (run_directory / "weights").write_bytes(content)
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "")  # `open_job_client` sets it.
    with open_session() as dashboard_url, open_job_client(dashboard_url) as jobs:
        jobs.copy_from_head(str(run_directory), tmp_path / "copy")
        with pytest.raises(RunError, match=r"Cannot read .*missing on the head\. tar:"):
            jobs.copy_from_head(str(tmp_path / "missing"), tmp_path / "other")
        log_directory = Path(ray._private.worker._global_node.get_logs_dir_path())
    assert (tmp_path / "copy/weights").read_bytes() == content
    assert not list(log_directory.glob("simyard-fetch-*"))
    assert 0 < sum(path.stat().st_size for path in log_directory.glob("job-driver-*")) < 5000
