"""Config text to plain dicts and lists: YAML, JSON and protobuf text."""

import io
import json
from typing import Any

import yaml
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    json_format,
    message_factory,
    text_format,
    wrappers_pb2,
)

from serving.errors import invalid, redact

_MAX_EXPANDED_BYTES = 32 << 20


def decode(data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()  # With any line ends.
    except UnicodeDecodeError as error:
        raise invalid(f"It is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for pydantic to read. YAML would make 010 eight and `no` false."""

    yaml_implicit_resolvers = {
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise invalid(f"line {key.start_mark.line + 1}: {key.value!r} is given twice.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())

    def construct_document(self, node: yaml.Node) -> Any:
        _expanded_size(node, {})
        return super().construct_document(node)


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    """Roughly its bytes with each alias written out. Nested aliases multiply."""
    if isinstance(node, yaml.ScalarNode):
        return 4 + len(node.value)
    if node not in known:
        known[node] = _MAX_EXPANDED_BYTES + 1  # For an alias inside its own anchor.
        children = node.value
        if isinstance(node, yaml.MappingNode):
            if odd := [key for key, _ in children if not isinstance(key, yaml.ScalarNode)]:
                raise invalid(f"line {odd[0].start_mark.line + 1}: a key must be plain text.")
            children = [each for pair in children for each in pair]
        known[node] = 4 + sum(_expanded_size(child, known) for child in children)
    if known[node] > _MAX_EXPANDED_BYTES:
        raise invalid(f"line {node.start_mark.line + 1}: its aliases expand to over 32 MiB.")
    return known[node]


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise invalid(f"{key!r} is given twice.")
        document[key] = value
    return document


def from_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # Its own text quotes the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise invalid(f"line {line}: {error.problem}") from None
    except (
        yaml.YAMLError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
    ) as error:
        raise invalid(f"It is not valid YAML: {redact(str(error))}") from None


def from_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_no_repeats)
    except (ValueError, RecursionError) as error:
        raise invalid(f"It is not valid JSON: {error}") from None


def parse_text_proto(text: str, message: Any) -> Any:
    try:
        return text_format.Parse(text, message)
    except text_format.ParseError as error:
        # Past the position, its text may quote the line, which may hold a private key.
        problem = str(error).partition(" : ")[2].rpartition("': ")[2].partition(": ")[0]
        text = f"line {error.GetLine() or '?'}: {problem or error}"[:300]
        raise invalid(f"Error parsing text-format {message.DESCRIPTOR.full_name}: {text}") from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"It is not valid protobuf text: {type(error).__name__}.") from None


def as_dict(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


# The small config messages that tensorflow-serving-api does not ship.
_SCHEMA = {
    "Batching": {
        **dict.fromkeys(
            (
                "max_batch_size",
                "batch_timeout_micros",
                "max_enqueued_batches",
                "num_batch_threads",
                "max_execution_batch_size",
            ),
            ".google.protobuf.Int64Value",
        ),
        "thread_pool_name": ".google.protobuf.StringValue",
        "enable_large_batch_splitting": ".google.protobuf.BoolValue",
        "allowed_batch_sizes": "TYPE_INT64",
        "pad_variable_length_inputs": "TYPE_BOOL",
    },
    "Prometheus": {"enable": "TYPE_BOOL", "path": "TYPE_STRING"},
    "Monitoring": {"prometheus_config": ".Prometheus"},
    "SSL": {
        **dict.fromkeys(("server_key", "server_cert", "custom_ca"), "TYPE_STRING"),
        "client_verify": "TYPE_BOOL",
    },
}


def from_text_proto(text: str, kind: str) -> dict[str, Any]:
    wrappers = wrappers_pb2.DESCRIPTOR
    file: Any = descriptor_pb2.FileDescriptorProto(
        name="config", dependency=[wrappers.name], syntax="proto3"
    )
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field, of) in enumerate(fields.items(), 1):
            label = "LABEL_REPEATED" if field.endswith("sizes") else "LABEL_OPTIONAL"
            typed = {"type_name" if of.startswith(".") else "type": of}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(wrappers.serialized_pb)
    pool.Add(file)
    message_type = message_factory.GetMessageClass(pool.FindMessageTypeByName(kind))
    return as_dict(parse_text_proto(text, message_type()))
