"""The files that users start a cluster from."""

import pytest
import yaml
from pydantic import ValidationError

from serving.config.server import ServerConfig
from tests.support.kuberay import RayService
from tests.support.server import REPOSITORY, tenserve


def read(name):
    return yaml.safe_load((REPOSITORY / name).read_text())


@pytest.mark.parametrize("name", ["cluster.yaml", "examples/own-machines.yaml"])
def test_cluster_files_fit_rays_schema(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(read(name))
    validate_config(config)
    assert "0.0.0.0" not in str(config)
    assert "ray-wheels" not in str(config)


def test_the_kuberay_example_can_start_turn_ready_and_be_upgraded():
    from ray.serve.schema import ServeDeploySchema

    RayService.model_validate(manifest := read("examples/kuberay.yaml"))
    spec = manifest["spec"]
    cluster = spec["rayClusterConfig"]
    (app,) = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"])).applications
    config, service = ServerConfig.read(app.args), cluster["headGroupSpec"]["headService"]["spec"]
    assert (cluster["authOptions"], config.wait_for_models) == ({"mode": "token"}, True)
    assert {each["port"] for each in service["ports"]} == {config.port, config.rest_api_port}
    for group in cluster["workerGroupSpecs"]:
        assert "httpGet" in group["template"]["spec"]["containers"][0]["readinessProbe"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("ray.io/v1", "ray.io/v2"),
        ("authOptions", "auth"),
        ("mode: token", "mode: Token"),
        ("        minReplicas: 0\n", ""),
        ("maxReplicas: 4", 'maxReplicas: "4"'),
        ("readinessProbe", "readyProbe"),
        ("port: 8500", "port: grpc"),
    ],
)
def test_the_kuberay_schema_refuses_mistakes(old, new):
    text = (REPOSITORY / "examples/kuberay.yaml").read_text()
    with pytest.raises(ValidationError):
        RayService.model_validate(yaml.safe_load(text.replace(old, new)))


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
