"""A local session binds to loopback, needs a token, contacts no host and leaves no orphans."""

import contextlib
import http.server
import ipaddress
import os
import re
import signal
import threading
import time
import urllib.error
import urllib.request

import psutil
import pytest

from simyard.services.runs.directory import RunDirectory


@pytest.fixture
def recording_proxy():
    """An HTTP proxy on loopback that records each request, and forwards none."""
    requested_paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def reject_request(self):
            requested_paths.append(self.path)
            self.send_error(502)

        do_GET = do_POST = do_PUT = do_CONNECT = reject_request

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requested_paths
        server.shutdown()


def start_training(start_cli, env=None):
    flags = "--steps", "1e9", "--workers", 1, "--out", "run"
    process = start_cli("train", "CartPole-v1", *flags, env=env)
    stderr_text = ""
    for line in process.stderr:
        stderr_text += line
        if "steps/s" in line:
            return process, stderr_text, psutil.Process(process.pid).children(recursive=True)
    pytest.fail(stderr_text)


def find_surviving_processes(processes):
    alive = psutil.wait_procs(processes, timeout=10)[1]
    command_lines = []
    for process in alive:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                command_lines.append(process.cmdline())
    return command_lines


def test_local_session_is_private_and_saves_on_interrupt(start_cli, recording_proxy, tmp_path):
    proxy, requested_paths = recording_proxy
    home = tmp_path / "home"
    home.mkdir()
    env = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], proxy)
    env |= dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1,localhost")
    env |= {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    process, stderr_text, children = start_training(start_cli, env)

    sockets = [connection for child in children for connection in child.net_connections("inet")]
    assert sum(connection.status == psutil.CONN_LISTEN for connection in sockets) > 5
    for address in (
        address
        for connection in sockets
        for address in (connection.laddr, connection.raddr)
        if address
    ):
        assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback

    token = (home / ".ray/auth_token").read_text().strip()
    url = re.search(r"http://127\.0\.0\.1:\d+", stderr_text)[0] + "/api/jobs/"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        opener.open(url)
    authenticated_request = urllib.request.Request(
        url, headers={"Authorization": f"Bearer {token}"}
    )
    assert opener.open(authenticated_request).status == 200

    os.killpg(process.pid, signal.SIGINT)
    output = stderr_text + "".join(process.communicate())
    assert process.returncode == 130
    assert token not in output
    assert "Traceback" not in output
    run = RunDirectory(tmp_path / "run")
    assert run.load_latest_checkpoint().counters.steps == run.load_metrics()[-1]["steps"] > 0
    assert find_surviving_processes(children) == []
    assert requested_paths == []
    assert not (home / "ray_bootstrap_config.yaml").exists()


@pytest.mark.long
def test_killed_driver_leaves_no_orphans(start_cli):
    process, _, children = start_training(start_cli)
    process.kill()
    assert len(children) > 5
    assert find_surviving_processes(children) == []


@pytest.mark.long
def test_interrupts_during_startup_leave_no_orphans(start_cli):
    process = start_cli("train", "CartPole-v1", "--workers", 1)
    driver = psutil.Process(process.pid)
    children = set()
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            children.update(driver.children(recursive=True))
            if len(children) > 3:
                os.killpg(process.pid, signal.SIGINT)  # As a terminal does
        time.sleep(0.1)
    assert process.returncode == 130
    assert find_surviving_processes(children) == []
    assert "Traceback" not in process.stderr.read()
