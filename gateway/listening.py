"""Opening the listening socket of the HTTP server or the Wyoming server."""

import socket

from speechfleet.gateway.errors import invalid_request


def listen(server_name: str, host: str, port: int, *, is_shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048, reuse_port=is_shared)
    except OSError as error:
        raise invalid_request(
            f"{server_name} can't listen on {host}, port {port}: {error.strerror}."
        ) from None
    # Connections inherit TCP_NODELAY. Without it, Nagle's algorithm delays a response's body 40 ms after its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
