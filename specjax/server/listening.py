"""The socket, and the web server on it."""

import ipaddress
import socket

import uvicorn
from starlette.applications import Starlette

from specjax.errors import OptionError


def bound(host: str, port: int) -> socket.socket:
    """Takes the address. Connections are refused until a server listens on it."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        endpoint = socket.socket(family, kind, protocol)
        endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            endpoint.bind(address)
        except OSError:
            endpoint.close()
            raise
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OptionError(f"Cannot listen on {host!r}, port {port}: {reason}.") from None
    return endpoint


def is_loopback(endpoint: socket.socket) -> bool:
    return ipaddress.ip_address(endpoint.getsockname()[0]).is_loopback


def url_of(endpoint: socket.socket) -> str:
    host, port = endpoint.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def web_server(app: Starlette, drain_seconds: int | None = None) -> uvicorn.Server:
    """On a signal it takes no more connections, and returns once the open ones have ended."""
    # uvloop would take over the descriptor on which the command hears signals.
    return uvicorn.Server(
        uvicorn.Config(
            app,
            loop="asyncio",
            lifespan="off",
            log_level="error",
            timeout_graceful_shutdown=drain_seconds,
        )
    )
