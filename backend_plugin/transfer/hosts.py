"""Host names and addresses, in either IP family."""

import socket


def bare_host(host: str) -> str:
    """People write an IPv6 address in brackets, as in a URL. Sockets take it without them."""
    return host[1:-1] if host.startswith("[") and host.endswith("]") else host


def family_of(host: str) -> socket.AddressFamily:
    """IPv4 for a name that has addresses of both families. Raises OSError or UnicodeError."""
    families = {family for family, *_ in socket.getaddrinfo(host, None)}
    return socket.AF_INET if socket.AF_INET in families else socket.AF_INET6


def numeric_host(host: str, family: socket.AddressFamily) -> str:
    """The address at which a socket of `family` reaches `host`. Raises OSError or UnicodeError.

    An IPv6 socket reaches an IPv4 host at its mapped address, such as ::ffff:10.0.0.1.
    """
    *_, address = socket.getaddrinfo(host, None, family, flags=socket.AI_V4MAPPED)[0]
    return socket.getnameinfo(address, socket.NI_NUMERICHOST)[0]
