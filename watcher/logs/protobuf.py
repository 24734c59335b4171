"""Decodes protobuf messages from a table of their fields. Protobuf loads only on first use."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any


class Schema:
    """The few fields that are read of some messages: name, number and type. A star repeats one."""

    def __init__(self, messages: Mapping[str, Mapping[str, tuple[int, str]]]) -> None:
        self._messages = messages

    def decode(self, name: str, data: bytes) -> Any:
        """Return the message, or `None` if the bytes are not one."""
        from google.protobuf.message import DecodeError

        try:
            return self._classes[name].FromString(data)
        except (DecodeError, UnicodeDecodeError):
            return None

    @cached_property
    def _classes(self) -> dict[str, Any]:
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

        field = descriptor_pb2.FieldDescriptorProto
        file = descriptor_pb2.FileDescriptorProto(name="log.proto")
        for name, fields in self._messages.items():
            message = file.message_type.add(name=name)
            for member, (number, declared) in fields.items():
                added, kind = message.field.add(name=member, number=number), declared.rstrip("*")
                added.label = field.LABEL_OPTIONAL if kind == declared else field.LABEL_REPEATED
                if kind in self._messages:
                    added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
                else:
                    added.type = field.Type.Value(f"TYPE_{kind.upper()}")
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        return {
            name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
            for name in self._messages
        }
