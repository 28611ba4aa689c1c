import ast
import subprocess
import sys

import pytest

from serving.errors import ServingError
from tests.support.server import REPOSITORY


def importers(package):
    found = set()
    for path in (*REPOSITORY.glob("serving/**/*.py"), *REPOSITORY.glob("deployments/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            if any(name.partition(".")[0] in package for name in names):
                found.add(str(path.relative_to(REPOSITORY)))
    return found


def test_one_loader_module_imports_tensorflow():
    assert importers({"tensorflow", "tensorflow_serving", "keras"}) == {
        "serving/loaders/tensorflow/runtime.py"
    }


def test_one_module_imports_the_http_server():
    assert importers({"ngh2"}) == {"serving/gateway/net/http2.py"}


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("deployments.app, deployments.client, deployments.cli.running", {"tensorflow"}),
        (
            "deployments.cli.main, deployments.cli.files, deployments.cli.serve",
            {"tensorflow", "ray"},
        ),
        ("deployments.cli.monitor", {"ray", "numpy", "pydantic"}),
        ("deployments.cli.main, deployments.cli.admin", {"tensorflow", "ray", "numpy", "pydantic"}),
    ],
)
def test_what_a_process_does_not_import(modules, absent):
    code = f"import sys, {modules}; print(*sys.modules)"
    assert not absent & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_a_module_that_hides_ours_is_named(tmp_path):
    (tmp_path / "serving.py").touch()
    command = sys.executable, "-c", "import deployments.app"
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"{tmp_path}/serving.py hides tenserve's own" in result.stderr


def test_a_ray_that_lacks_a_private_name_is_refused_at_start(monkeypatch):
    from deployments import ray_private

    ray_private.check()
    monkeypatch.setattr("ray.serve.delete", lambda name: None)
    with pytest.raises(ServingError, match=r"ray\.serve:delete"):
        ray_private.check()
