"""A Ray cluster of several nodes on this machine, driven by Ray's own commands."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from tests.support.server import BIN, REPOSITORY, Client, free_port, until, with_title


def ray_environment(home):
    """With this file in HOME, Ray asks no cloud metadata address who it runs on."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    lines = (REPOSITORY / "ray.env").read_text().splitlines()
    preferred = dict(line.split()[1].split("=", 1) for line in lines if line.startswith("export"))
    return preferred | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "PYTHONPATH": str(REPOSITORY),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Idle helpers of several nodes would fill two cores.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_health_check_timeout_ms": "5000",
    }


class Cluster(Client):
    def __init__(self, home, nodes):
        super().__init__()
        self.home, self.nodes, self._dashboard = home, nodes, free_port()
        self.app = {}  # More keys for the app in the Serve config.
        self.head = nodes.add_node(
            num_cpus=0,
            include_dashboard=True,
            dashboard_port=self._dashboard,
            temp_dir=str(home / "ray"),
        )

    def add_worker(self, **resources):
        return self.nodes.add_node(**{"num_cpus": 4} | resources)

    def drain(self, node):
        """As a cloud's notice of preemption does."""
        why = "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"
        where = f"--address={self.nodes.address}", f"--node-id={node}"
        subprocess.run([BIN / "ray", "drain-node", *why, *where], check=True)

    def serve(self, *arguments):
        address = "--address", f"http://127.0.0.1:{self._dashboard}"
        return subprocess.run(
            [BIN / "serve", *arguments, *address], check=True, capture_output=True, text=True
        ).stdout

    def write(self, *models, **options):
        args = {"port": self.port, "rest_api_port": self.rest_port, "models": models}
        app = {
            "name": "tenserve",
            "import_path": "deployments.app:build",
            "route_prefix": None,
            "args": args,
        } | self.app
        document = {"proxy_location": "Disabled", "applications": [app] if models else []} | options
        (self.home / "serve.yaml").write_text(json.dumps(document, default=str))
        return self.home / "serve.yaml"

    def deploy(self, *models):
        self.serve("deploy", self.write(*models))

    def wait_for_replicas(self, model, version, count):
        until(lambda: self.available(model) and len(self.replicas(model, version)) == count, 150)
        return self.replicas(model, version)

    def processes(self, title=""):
        return with_title(psutil.Process().children(recursive=True), title)


@contextmanager
def running_cluster(**environment):
    home = Path(tempfile.mkdtemp(dir="/tmp"))
    with patch.dict(os.environ, ray_environment(home) | environment):
        from ray.cluster_utils import Cluster as Nodes

        before, nodes = set(psutil.Process().children(recursive=True)), Nodes()
        try:
            yield Cluster(home, nodes)
        finally:
            for process in set(psutil.Process().children(recursive=True)) - before:
                with suppress(psutil.Error):
                    process.kill()
            nodes.shutdown()
            shutil.rmtree(home, ignore_errors=True)
