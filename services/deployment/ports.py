"""Port availability check, before a server starts."""

import socket

from simyard.sims.common.errors import InputError


def check_port_and_get_url(host: str, port: int) -> str:
    """Return the server's URL, or raise if the port is unavailable.

    The server itself would report a port in use late, and only in its log.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        if not 0 < port < 65_536:
            raise OSError(0, "the port must be from 1 to 65535")
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host} port {port}: {reason}.") from None
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
