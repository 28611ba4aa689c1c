"""Protobuf messages from a short description, in a pool of their own.

A client library in the same process may define the same names in the default pool.
"""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Schema:
    """A message is a list of fields, such as `1 name string, 2 shape int64[], 3 more {Value}`.

    `[]` is a repeated field and `{}` a map from strings. `|` marks the message's one `oneof`.
    """

    def __init__(self, package: str, messages: Mapping[str, str]) -> None:
        self._package, self._pool = package, descriptor_pool.DescriptorPool()
        self.file = descriptor_pb2.FileDescriptorProto(
            name=f"{package}.proto", package=package, syntax="proto3"
        )
        for name, fields in messages.items():
            message = self.file.message_type.add(name=name)
            for field in filter(None, fields.split(", ")):
                self._add(message, *field.split())
        self._pool.Add(self.file)

    def _add(self, message: Any, number: str, name: str, kind: str) -> None:
        many = kind.endswith(("[]", "}"))
        field = message.field.add(
            name=name, number=int(number), label="LABEL_REPEATED" if many else "LABEL_OPTIONAL"
        )
        field.json_name = re.sub("_(.)", lambda found: found[1].upper(), name)
        if kind.endswith("|"):
            message.oneof_decl or message.oneof_decl.add(name="choice")
            field.oneof_index = 0
        if kind.startswith("{"):
            entry_name = f"{name.title().replace('_', '')}Entry"
            entry = message.nested_type.add(name=entry_name, options={"map_entry": True})
            self._add(entry, "1", "key", "string")
            self._add(entry, "2", "value", kind.strip("{}"))
            kind = f"{message.name}.{entry_name}"
        kind = kind.strip("[]|")
        field.type = getattr(field, f"TYPE_{kind.upper() if kind.islower() else 'MESSAGE'}")
        if not kind.islower():
            field.type_name = f".{self._package}.{kind}"

    def __getitem__(self, name: str) -> Any:
        found = self._pool.FindMessageTypeByName(f"{self._package}.{name}")
        return message_factory.GetMessageClass(found)
