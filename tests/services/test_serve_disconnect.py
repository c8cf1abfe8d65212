"""A client disconnect neither breaks the server nor prints an error."""

import json
import signal
import socket
import struct
import time
from urllib.parse import urlsplit

import pytest
import requests

from simyard.services import train

BODY = json.dumps({"observations": [[0, 0, 0, 0]] * 5000}).encode()
HEADER = f"POST /act HTTP/1.1\r\nHost: simyard\r\nContent-Length: {len(BODY)}\r\n\r\n".encode()


@pytest.mark.long
def test_client_disconnect_prints_no_traceback(start_cli, tmp_path):
    settings = {"eval_episodes": 1}
    train("CartPole-v1", steps=1, workers=0, out=tmp_path / "run", settings=settings)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = start_cli("serve", "run", "--port", port, "--json")
    url = json.loads(server.stdout.readline())["url"]
    for request in (HEADER[:20], HEADER, HEADER + BODY[:100], HEADER + BODY):
        for delay_seconds, is_reset in ((0, False), (0.01, False), (0.5, False), (0.5, True)):
            with socket.create_connection((urlsplit(url).hostname, port)) as client:
                if is_reset:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.sendall(request)
                time.sleep(delay_seconds)
    with requests.Session() as session:
        session.trust_env = False
        assert len(session.post(f"{url}/act", data=BODY).json()["actions"]) == 5000
    time.sleep(2)  # Ray forwards a replica's log in batches.
    server.send_signal(signal.SIGINT)
    stderr = server.communicate(timeout=60)[1]
    assert "Traceback" not in stderr
    assert "ERROR" not in stderr
