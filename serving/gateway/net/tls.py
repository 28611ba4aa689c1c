"""PEM text to an SSL context."""

import os
import ssl

from serving.config.settings import Tls


def server_context(tls: Tls | None, protocol: str) -> ssl.SSLContext | None:
    if tls is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols([protocol])
    # The library wants a path, and a private key should not reach the disk.
    with open(os.memfd_create("pem"), "w") as file:
        print(tls.server_key, tls.server_cert, sep="\n", file=file, flush=True)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    if tls.client_verify:
        context.load_verify_locations(cadata=tls.custom_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context
