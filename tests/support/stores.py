"""Object stores on loopback."""

import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from s3fs import S3FileSystem

from tests.support.server import free_port, is_open, program, until

# Azurite's documented development account.
AZURITE_KEY = (
    "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="
)


@contextmanager
def running(command, port, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet | options) as process:
        try:
            until(lambda: is_open(port))
            yield process
        finally:
            process.kill()


@contextmanager
def s3_server():
    S3FileSystem.clear_instance_cache()  # One that is kept would call the last server.
    port = free_port()
    with running([sys.executable, "-P", Path(__file__).with_name("s3.py"), port], port):
        yield port


@contextmanager
def gcs_server():
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "gcp_storage_emulator",
        "start",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    with running([*command, "--in-memory", "--default-bucket=models"], port):
        yield port


@contextmanager
def azure_server():
    """Yields a connection string."""
    port = free_port()
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with running(
        [program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port, *flags], port
    ):
        yield (
            f"DefaultEndpointsProtocol=http;AccountName=devstoreaccount1;AccountKey={AZURITE_KEY};"
            f"BlobEndpoint=http://127.0.0.1:{port}/devstoreaccount1;"
        )


def _refusal(status, code):
    body = b"<Error><Code>%b</Code><Message>%b</Message></Error>" % (code, code)
    head = b"HTTP/1.1 %d No\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    return head % (status, len(body)) + body


class Relay:
    """Stands between a client and a store, and can fail as a network or a policy does."""

    def __init__(self, target):
        self.port, self._target = free_port(), target
        self.down = self.forbidden = False
        self.cut_on = None  # Go down when a request holds these bytes.
        self.spared = 0  # But for so many such requests.
        self.conflict_on = None  # Answer such a request as S3 does the loser of a race.
        self.snap_after = None  # End one connection, after this many more bytes of replies.
        self.requests = []
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._target))
                for pair in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, target, is_request):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                if is_request:
                    self.last_request = data
                    self.requests.append(data.partition(b"\r\n")[0][:200])
                    if self.cut_on and self.cut_on in self.requests[-1]:
                        self.down, self.spared = (
                            self.down or not self.spared,
                            max(self.spared - 1, 0),
                        )
                if self.down:
                    break
                if is_request and self.forbidden:
                    source.sendall(_refusal(403, b"AccessDenied"))
                    break
                if is_request and self.conflict_on and self.conflict_on in self.requests[-1]:
                    source.sendall(_refusal(409, b"ConditionalRequestConflict"))
                    break
                if not is_request and self.snap_after is not None:
                    self.snap_after -= len(data)
                    if self.snap_after < 0:
                        self.snap_after = None
                        break
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
