"""PEM text to what TLS libraries take."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from serving.config.settings import Tls


@contextmanager
def pem_file(text: str) -> Iterator[str]:
    """Libraries want a path, and a private key should not reach the disk."""
    with open(os.memfd_create("pem"), "w") as file:
        print(text, file=file, flush=True)
        yield f"/proc/self/fd/{file.fileno()}"


def server_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with pem_file(f"{tls.server_key}\n{tls.server_cert}") as path:
        context.load_cert_chain(path, password="")
    if tls.client_verify:
        context.load_verify_locations(cadata=tls.custom_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
