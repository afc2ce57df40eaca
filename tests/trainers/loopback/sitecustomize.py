"""Runs first in every Python that has this folder on its path: notes each host it reaches for, and bars the others."""

import os
import sys

LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1", "localhost")


def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host:
        host = host.decode() if isinstance(host, bytes) else host
        with open(os.environ["HOSTS_REACHED"], "a") as file:
            file.write("loopback\n" if host in LOOPBACK else f"{host}\n")
        if host not in LOOPBACK:
            raise PermissionError(f"The tests keep to loopback, and {host} is not on it.")


sys.addaudithook(watch)
