"""The files that users start a cluster from."""

import pytest
import yaml
from kubernetes_validate import validate

from serving.config.server import ServerConfig
from tests.support.server import REPOSITORY, tenserve

# The fields that KubeRay 1.6 and 1.7 both define for a RayService, at least for the example.
# `...` is a part that Kubernetes itself defines.
GROUP = {"rayStartParams": dict, "template": ...}
RAY_SERVICE = {
    "serveConfigV2": str,
    "rayClusterConfig": {
        "rayVersion": str,
        "authOptions": {"mode": str, "secretName": str},
        "enableInTreeAutoscaling": bool,
        "headGroupSpec": GROUP | {"headService": ..., "serviceType": str},
        "workerGroupSpecs": [GROUP | {"groupName": str, "minReplicas": int, "maxReplicas": int}],
    },
}


def read(name):
    return yaml.safe_load((REPOSITORY / name).read_text())


def check(value, schema, key=""):
    if schema is ...:
        kind = "Service" if key == "headService" else "Pod"
        validate(
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}} | value,
            "1.34",
            strict=True,
        )
    elif isinstance(schema, dict):
        for name, each in value.items():
            check(each, schema[name], name)
    elif isinstance(schema, list):
        for each in value:
            check(each, schema[0])
    else:
        assert type(value) is schema, key


@pytest.mark.parametrize("name", ["cluster.yaml", "examples/own-machines.yaml"])
def test_cluster_files_fit_rays_schema(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(read(name))
    validate_config(config)
    assert "0.0.0.0" not in str(config)
    assert "ray-wheels" not in str(config)


def test_the_kuberay_example_can_start_turn_ready_and_be_upgraded():
    from ray.serve.schema import ServeDeploySchema

    spec = read("examples/kuberay.yaml")["spec"]
    check(spec, RAY_SERVICE)
    cluster = spec["rayClusterConfig"]
    (app,) = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"])).applications
    config, service = ServerConfig.read(app.args), cluster["headGroupSpec"]["headService"]["spec"]
    assert (cluster["authOptions"], config.wait_for_models) == ({"mode": "token"}, True)
    assert {each["port"] for each in service["ports"]} == {config.port, config.rest_api_port}
    for group in cluster["workerGroupSpecs"]:
        assert "httpGet" in group["template"]["spec"]["containers"][0]["readinessProbe"]


def test_check_reads_a_serve_config(tmp_path):
    assert "version 1: policy latest" in tenserve("check", REPOSITORY / "serve.yaml").stdout
    text = (REPOSITORY / "serve.yaml").read_text()
    for old, new, said in [
        ("host:", "hots:", "Did you mean host"),
        ("name: spiral", "name: spiral\n          rollout: {}", "--state_dir"),
        ("deployments.app", "other", "no application"),
    ]:
        (tmp_path / "serve.yaml").write_text(text.replace(old, new))
        assert said in tenserve("check", tmp_path / "serve.yaml").stderr
