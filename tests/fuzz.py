"""python -m tests.fuzz rest|grpc|config [libFuzzer's flags]: all errors must be ServingErrors."""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["serving"]):
    from serving.config import model_file, settings
    from serving.core.tensors import STRING, Signature, TensorSpec
    from serving.errors import ServingError
    from serving.loaders.base import LoadOptions
    from serving.protocol import framing, protos
    from serving.protocol.codec import Served
    from serving.protocol.signature import NUMPY_TYPES
    from serving.protocol.tfs import addressing, codecs

SPECS = {"string" if t == STRING else t.name: TensorSpec(t) for t in NUMPY_TYPES.values()}
SIGNATURES = {name: Signature({"x": spec}, {"x": spec}) for name, spec in SPECS.items()}
SIGNATURES["serving_default"] = SIGNATURES["float32"]
SIGNATURES["pair"] = Signature(*[{"a": SPECS["float32"], "b": SPECS["string"]}] * 2)
SIGNATURES["regress"] = Signature({"inputs": SPECS["string"]}, {"outputs": SPECS["float32"]})
SERVED = Served("m", 1, SIGNATURES, LoadOptions(max_tensor_bytes=1 << 16))
REST, GRPC = ([codec(SERVED) for codec in kinds] for kinds in (codecs.REST, codecs.GRPC))


def echo(codec, body):
    with suppress(ServingError):
        request = codec.decode(memoryview(body))
        if codec.operation == "Predict":
            codec.encode(request, [request.runs[0][1]])


def rest(data):
    for codec in REST:
        echo(codec, data)
    echo(REST[0], data + b" " * 9000)
    with suppress(ServingError):
        addressing.parse_url("POST", data)


def grpc(data):
    for codec in GRPC:
        echo(codec, data)
        with suppress(ServingError):
            codec.find_model(data)
    with suppress(ServingError):
        framing.decompress(framing.grpc_message(data, 1 << 20), b"gzip", 1000)


def config(data):
    for name in ("a.yaml", "a.json", "a.config"):
        with suppress(ServingError):
            model_file.parse(data, name)
    with suppress(ServingError):
        settings.parse_batching(data)


def seeds(target):
    from google.protobuf.json_format import ParseDict

    if target == "config":
        model = {
            "name": "m",
            "base_path": "/m",
            "traffic": {"1": 2},
            "batching": {"max_batch_size": 2},
            "replicas": 2,
        }
        yield json.dumps({"models": [model | {"model_version_policy": {"all": None}}]}).encode()
        yield b"models:\n- &a {name: m, base_path: /m, replicas: !!int 1}\n- {<<: *a, name: n}"
        yield b'model_config_list { config { name: "m" base_path: "/m" model_type: 1 } }'
    for path in (Path(__file__).parent / "conformance/cases").glob("*.jsonl"):
        for request in (json.loads(line)["request"] for line in path.read_text().splitlines()):
            if target == "rest" and "body" in request:
                yield request["body"].encode(errors="replace")
            elif (
                target == "grpc"
                and "<<" not in str(request)
                and request.get("rpc") in ("Predict", "Regress")
            ):
                kind = (
                    protos.PredictRequest
                    if request["rpc"] == "Predict"
                    else protos.RegressionRequest
                )
                yield ParseDict(request["message"], kind()).SerializeToString()


if __name__ == "__main__":
    corpus = tempfile.mkdtemp()
    for number, seed in enumerate(seeds(sys.argv[1])):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup(
        [
            sys.argv[0],
            corpus,
            "-seed=1",
            "-timeout=10",
            f"-artifact_prefix={corpus}/",
            *sys.argv[2:],
        ],
        globals()[sys.argv[1]],
    )
    atheris.Fuzz()
