"""A cluster file, really brought up, with the Serve config as it ships."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import ray_environment
from tests.support.server import BIN, REPOSITORY, program


def read(name):
    return next(yaml.safe_load_all((REPOSITORY / name).read_text()))


# In namespaces of its own, `ray stop` can reach no other Ray, and port 22 is free.
SCRIPT = """
set -e
ip link set lo up
mount -t tmpfs tmpfs /run && mkdir /run/sshd
mount --bind passwd /etc/passwd
ssh-keygen -q -N '' -t ed25519 -f key
$SSHD -f sshd_config -E sshd.log
ray up -y --no-config-cache cluster.yaml
tenserve wait spiral --timeout 120
tenserve predict spiral '{"instances": [[0.0, 0.5]]}' > answer
ray down -y cluster.yaml
! curl -s localhost:8501/healthz
"""


def test_ray_up_predict_ray_down():
    sshd, _ = program("sshd"), program("rsync")
    if os.getuid() or subprocess.run([program("unshare"), "-n", "true"]).returncode:
        pytest.skip("it needs root, and namespaces")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        home = Path(scratch)
        env = ray_environment(home) | {"PATH": f"{BIN}:{os.environ['PATH']}", "SSHD": sshd}
        del env["RAY_AUTH_TOKEN"]  # `ray up` makes one, and copies it.
        (home / "passwd").write_text(
            f"root::0:0::{home}:/bin/bash\nsshd:x:999:999::/run/sshd:/bin/false\n"
        )
        (home / ".bash_profile").write_text("".join(f"export {k}='{v}'\n" for k, v in env.items()))
        settings = f"ListenAddress 127.0.0.1\nHostKey {home}/key\nAuthorizedKeysFile {home}/key.pub"
        (home / "sshd_config").write_text(
            f"{settings}\nStrictModes no\nPasswordAuthentication no\n"
        )
        (home / "checkout").mkdir()
        shutil.copy(REPOSITORY / "serve.yaml", home / "checkout")
        cluster = read("examples/own-machines.yaml") | {
            "provider": {"type": "local", "head_ip": "127.0.0.1", "worker_ips": []},
            "auth": {"ssh_user": "root", "ssh_private_key": f"{home}/key"},
            "file_mounts": {"~/tenserve": f"{home}/checkout"},
            "min_workers": 0,
            "max_workers": 0,
            "setup_commands": [],
        }
        (home / "cluster.yaml").write_text(json.dumps(cluster))
        namespaces = "unshare", "-npfm", "--mount-proc", "--kill-child"
        subprocess.run(
            [*namespaces, "bash", "-c", SCRIPT], cwd=home, env=env, check=True, timeout=300
        )
        assert json.loads((home / "answer").read_text())["predictions"][0][0] > 0.9
