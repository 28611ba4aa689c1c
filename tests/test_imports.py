import ast
import subprocess
import sys

import pytest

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


def test_serving_never_imports_ray_or_deployments():
    assert {path.partition("/")[0] for path in importers({"ray", "deployments"})} == {"deployments"}


def test_one_loader_module_imports_tensorflow():
    assert importers({"tensorflow", "tensorflow_serving", "keras"}) == {
        "serving/loaders/tensorflow/runtime.py"
    }


def test_one_module_imports_the_http_server():
    assert importers({"ngh2"}) == {"deployments/gateway/http2.py"}


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("deployments.app, deployments.client, deployments.cli.running", {"tensorflow"}),
        (
            "deployments.cli.main, deployments.cli.files, deployments.cli.serve",
            {"tensorflow", "ray"},
        ),
        ("deployments.cli.main, deployments.cli.admin", {"tensorflow", "ray", "numpy", "pydantic"}),
    ],
)
def test_what_a_process_does_not_import(modules, absent):
    code = f"import sys, {modules}; print(*sys.modules)"
    assert not absent & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
