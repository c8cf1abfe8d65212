"""An HTTP endpoint on Ray Serve. The caller's `Endpoint` parses and handles the requests."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ray import serve
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from simyard.cluster.runtime import ray_internals
from simyard.cluster.runtime.environment import override_environment, restore_home_directory
from simyard.cluster.runtime.session import open_session
from simyard.sims.common.errors import InputError, RequestTooLargeError

_MAX_BATCH_SIZE = 32
_MAX_QUEUED_REQUESTS = 1024


class Endpoint(Protocol):
    description: dict[str, Any]
    max_bytes: int

    def parse_request(self, body: bytes) -> Any:
        """Parse one request, or raise `InputError`, so that a bad one cannot fail its batch."""

    def compute_responses(self, inference_requests: Sequence[Any]) -> list[Any]: ...


class EndpointReplica:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        restore_home_directory()
        ray_internals.bind_serve_replica_to_node_ip()

    async def __call__(self, request: Request) -> JSONResponse:
        route = request.method, request.url.path.rstrip("/")
        if route == ("GET", ""):
            return JSONResponse(self._endpoint.description)
        if route != ("POST", "/act"):
            status = 405 if route[1] in ("", "/act") else 404
            return JSONResponse({"error": "Valid requests: POST /act, and GET /."}, status)
        try:
            inference_request = self._endpoint.parse_request(await self._read_body(request))
        except InputError as error:
            return JSONResponse(
                {"error": str(error)}, 413 if isinstance(error, RequestTooLargeError) else 400
            )
        except ClientDisconnect:
            return JSONResponse({"error": "The client closed the connection."}, 499)
        return JSONResponse(await self._handle_batch(inference_request))

    async def _read_body(self, request: Request) -> bytes:
        body = bytearray()
        max_bytes = self._endpoint.max_bytes
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise RequestTooLargeError(
                    f"The request is over the limit of {max_bytes // 2**20} MB."
                )
        return bytes(body)

    # Queued requests are batched, but none is delayed to fill a batch.
    @serve.batch(max_batch_size=_MAX_BATCH_SIZE, batch_wait_timeout_s=0)
    async def _handle_batch(self, inference_requests: list[Any]) -> list[Any]:
        return self._endpoint.compute_responses(inference_requests)


def serve_until_interrupted(
    endpoint: Endpoint, host: str, port: int, num_replicas: int, on_ready: Callable[[], object]
) -> None:
    logging_config: Any = {"log_level": "ERROR", "enable_access_log": False}
    deployment: Any = serve.deployment(
        name="policy",
        num_replicas=num_replicas,
        max_ongoing_requests=2 * _MAX_BATCH_SIZE,
        max_queued_requests=_MAX_QUEUED_REQUESTS,
        ray_actor_options={"num_cpus": 0},
        logging_config=logging_config,
    )(EndpointReplica)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    # Serve's controller emits deprecation warnings about its own code.
    with override_environment({"PYTHONWARNINGS": "ignore::DeprecationWarning"}), open_session():
        serve.start(http_options={"host": host, "port": port}, logging_config=logging_config)
        serve.run(deployment.bind(endpoint), name="simyard")
        on_ready()
        try:
            while True:
                time.sleep(1)
                ray_internals.check_ray_processes()
        except KeyboardInterrupt:
            ray_internals.delete_serve_application("simyard")
            raise
