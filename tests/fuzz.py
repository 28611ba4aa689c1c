"""python -m tests.fuzz TARGET [libFuzzer's flags]: all errors must be ServingErrors."""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["serving"]):
    from serving.config import model_file, settings
    from serving.core.routes import ModelSpec
    from serving.core.tensors import STRING, Signature, TensorSpec, example_tensor
    from serving.errors import ServingError
    from serving.loaders.base import LoadOptions
    from serving.loaders.onnx.loader import external_files
    from serving.loaders.python.loader import read_uses
    from serving.loaders.table.files import read_bases
    from serving.protocol import framing, protos
    from serving.protocol.codec import Served
    from serving.protocol.codecs import CODECS
    from serving.protocol.open_inference import rest_infer
    from serving.protocol.open_inference.messages import SCHEMA
    from serving.protocol.signature import NUMPY_TYPES
    from serving.protocol.tfs import addressing, codecs, grpc_client

SPECS = {"string" if t == STRING else t.name: TensorSpec(t) for t in NUMPY_TYPES.values()}
SIGNATURES = {name: Signature({"x": spec}, {"x": spec}) for name, spec in SPECS.items()}
SIGNATURES["serving_default"] = SIGNATURES["float32"]
SIGNATURES["pair"] = Signature(*[{"a": SPECS["float32"], "b": SPECS["string"]}] * 2)
WIDE = {
    name: TensorSpec(SPECS[name].dtype, (-1,)) for name in ("float32", "int64", "bool", "string")
}
SIGNATURES["wide"] = Signature(WIDE, WIDE)
SIGNATURES["regress"] = Signature({"inputs": SPECS["string"]}, {"outputs": SPECS["float32"]})
SERVED = Served("m", 1, SIGNATURES, LoadOptions(max_tensor_bytes=1 << 16))
REST, GRPC = ([codec(SERVED) for codec in kinds] for kinds in (codecs.REST, codecs.GRPC))
OPEN = [
    codec(SERVED) for name, codec in CODECS.items() if name.endswith(("/infer", "stream_infer"))
]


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


def open_inference(data):
    size = data.find(b"}\0") + 1 or len(data)
    for codec in OPEN:
        echo(codec, rest_infer.pack(size, data) if codec.protocol == "REST" else data)
    echo(OPEN[2], rest_infer.pack(size + 9000, b" " * 9000, data))
    with suppress(ServingError):
        OPEN[0].find_model(data)


def files(data):
    for read in (external_files, read_uses, read_bases):
        with suppress(ServingError):
            read(data)


def config(data):
    for name in ("a.yaml", "a.json", "a.config"):
        with suppress(ServingError):
            model_file.parse(data, name)
    with suppress(ServingError):
        settings.parse_batching(data)


def seeds(target):
    from google.protobuf.json_format import ParseDict

    from tests.support.models import write_onnx

    if target == "open_inference":
        for name, kind, field in (
            ("float32", "FP32", "fp32"),
            ("string", "BYTES", "bytes"),
            ("int8", "INT8", "int"),
        ):
            tensor = {"name": "x", "datatype": kind, "shape": [1]}
            body = {"id": "1", "parameters": {"signature_name": name}, "outputs": [{"name": "x"}]}
            yield json.dumps(body | {"inputs": [tensor | {"data": [1]}]}).encode()
            raw = tensor | {"parameters": {"binary_data_size": 4}}
            yield json.dumps(body | {"inputs": [raw]}).encode() + bytes(4)
            body["parameters"] = {"signature_name": {"string_param": name}}
            typed = tensor | {"contents": {f"{field}_contents": [b"" if field == "bytes" else 1]}}
            for more in {"inputs": [typed]}, {"inputs": [tensor], "raw_input_contents": [bytes(4)]}:
                yield SCHEMA["ModelInferRequest"](
                    model_name="m", **body, **more
                ).SerializeToString()
    if target == "rest":
        yield json.dumps(
            {
                "signature_name": "wide",
                "instances": [dict(zip(WIDE, (1, 2, True, ""), strict=True))],
            }
        ).encode()
    if target == "grpc":
        inputs = {name: example_tensor(spec) for name, spec in WIDE.items()}
        yield grpc_client.request(ModelSpec("m"), "wide", inputs)
    if target == "files":
        yield b"uses: {a: 1, b: stable}"
        yield (Path(__file__).parent / "fixtures/delta-format-1/2/delta.json").read_bytes()
        yield (
            write_onnx(Path(tempfile.mkdtemp(), "1"), 1, external=True) / "1/model.onnx"
        ).read_bytes()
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
