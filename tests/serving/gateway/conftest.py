import tempfile
from pathlib import Path

import pytest

from tests.support.gateway import Gateway


@pytest.fixture
def start():
    started = []

    def start(*arguments, **flags):
        flags = {"shutdown_timeout_seconds": 0.2} | flags
        started.append(Gateway(Path(tempfile.mkdtemp(dir=folder)), *arguments, **flags))
        return started[-1]

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield start
        for gateway in started:
            gateway.close()
