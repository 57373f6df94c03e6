"""AMQP 1.0 on Artemis. A record maps `SECTION.FIELD` to a pair of a type and a value."""

import io
import struct
from collections.abc import Iterator
from typing import Any
from urllib.parse import SplitResult

from connection import Connection, Record

type Item = tuple[str, Any]

NULL: Item = ("null", None)
OPEN, BEGIN, ATTACH, FLOW, TRANSFER, DISPOSITION, DETACH, END, CLOSE = range(0x10, 0x19)
ACCEPTED, SOURCE, TARGET, SASL_INIT, SASL_OUTCOME = 0x24, 0x28, 0x29, 0x41, 0x44
SECTIONS = {
    0x70: "header",
    0x72: "message-annotations",
    0x73: "properties",
    0x74: "application-properties",
    0x75: "data",
    0x77: "amqp-value",
}
LIST_FIELDS = {
    "header": ["durable", "priority", "ttl"],
    "properties": [
        *("message-id", "user-id", "to", "subject", "reply-to", "correlation-id", "content-type"),
        *("content-encoding", "absolute-expiry-time", "creation-time", "group-id"),
    ],
}
CONSTANTS: dict[int, Item] = {
    0x40: NULL,
    0x41: ("boolean", True),
    0x42: ("boolean", False),
    0x43: ("uint", 0),
    0x44: ("ulong", 0),
    0x45: ("list", []),
}
# The type and the struct format of each format code. Encoding takes the first code of a type.
FIXED_WIDTH = {
    0x56: ("boolean", "?"),
    0x50: ("ubyte", "B"),
    0x51: ("byte", "b"),
    0x60: ("ushort", "H"),
    0x70: ("uint", "I"),
    0x52: ("uint", "B"),
    0x71: ("int", "i"),
    0x54: ("int", "b"),
    0x80: ("ulong", "Q"),
    0x53: ("ulong", "B"),
    0x81: ("long", "q"),
    0x55: ("long", "b"),
    0x82: ("double", "d"),
    0x83: ("timestamp", "q"),
}
# The codes with a 4-byte size. Clearing bit 4 gives the code with a 1-byte size.
VARIABLE_WIDTH = {
    0xB0: "binary",
    0xB1: "string",
    0xB3: "symbol",
    0xD0: "list",
    0xD1: "map",
    0xF0: "array",
}


def encode_item(item: Item) -> bytes:
    kind, value = item
    if kind == "null":
        return b"\x40"
    if kind == "described":
        return bytes([0, 0x53, value[0]]) + encode_item(value[1])
    for code, (fixed_kind, struct_format) in FIXED_WIDTH.items():
        if fixed_kind == kind:
            return struct.pack(f">B{struct_format}", code, value)
    if kind in ("list", "map"):
        data = struct.pack(">I", len(value)) + b"".join(map(encode_item, value))
    else:
        data = value.encode("latin-1")
    code = next(code for code, variable_kind in VARIABLE_WIDTH.items() if variable_kind == kind)
    return struct.pack(">BI", code, len(data)) + data


def decode_item(stream: io.BytesIO) -> Item:
    code = stream.read(1)[0]
    if code == 0:
        return "described", (decode_item(stream)[1], decode_item(stream))
    if code in CONSTANTS:
        return CONSTANTS[code]
    if code in FIXED_WIDTH:
        kind, struct_format = FIXED_WIDTH[code]
        return kind, struct.unpack(
            f">{struct_format}", stream.read(struct.calcsize(struct_format))
        )[0]
    kind, width = VARIABLE_WIDTH[code | 0x10], 4 if code & 0x10 else 1
    data = io.BytesIO(stream.read(int.from_bytes(stream.read(width))))
    if kind in ("list", "map"):
        return kind, [decode_item(data) for _ in range(int.from_bytes(data.read(width)))]
    return kind, data.read().decode("latin-1")


def describe_list(descriptor: int, *fields: Item) -> Item:
    return "described", (descriptor, ("list", fields))


def encode_record(record: Record) -> bytes:
    payload = b""
    for descriptor, section in SECTIONS.items():
        prefix = f"{section}."
        fields = {
            name.removeprefix(prefix): record[name] for name in record if name.startswith(prefix)
        }
        if section in record:
            item = record[section]
        elif section in LIST_FIELDS:
            item = "list", [fields.get(name, NULL) for name in LIST_FIELDS[section]]
        elif fields:
            key_kind = "symbol" if section == "message-annotations" else "string"
            item = "map", [part for name in fields for part in ((key_kind, name), fields[name])]
        else:
            continue
        payload += encode_item(("described", (descriptor, item)))
    return payload


def decode_record(payload: io.BytesIO) -> Record:
    record: Record = {}
    while payload.tell() < len(payload.getvalue()):
        _, (descriptor, (kind, value)) = decode_item(payload)
        section = SECTIONS[descriptor]
        if kind == "list":
            fields = dict(zip(LIST_FIELDS[section], value, strict=False))
        elif kind == "map":
            fields = {key[1]: item for key, item in zip(value[::2], value[1::2], strict=True)}
        else:
            record[section] = kind, value
            continue
        record |= {f"{section}.{name}": item for name, item in fields.items() if item != NULL}
    return record


class Client(Connection):
    def __init__(self, url: SplitResult) -> None:
        super().__init__(url)
        self.sent_count = 0
        self.write_bytes(b"AMQP\3\1\0\0")
        self.read_bytes(8)
        response = ("binary", f"\0{self.user}\0{self.password}")
        self.write_frame(SASL_INIT, ("symbol", "PLAIN"), response)
        self.read_frame(SASL_OUTCOME)
        self.write_bytes(b"AMQP\0\1\0\0")
        self.read_bytes(8)
        self.write_frame(OPEN, ("string", "plain"))
        self.write_frame(BEGIN, NULL, ("uint", 0), ("uint", 1000), ("uint", 1000))

    def write_frame(self, descriptor: int, *fields: Item, payload: bytes = b"") -> None:
        body = encode_item(describe_list(descriptor, *fields)) + payload
        self.write_bytes(struct.pack(">IBBH", 8 + len(body), 2, descriptor == SASL_INIT, 0) + body)

    def read_frame(self, expected_descriptor: int) -> tuple[list[Item], io.BytesIO]:
        """Skips other frames. Returns the fields of the performative, and the payload."""
        while True:
            body = io.BytesIO(self.read_bytes(int.from_bytes(self.read_bytes(4)) - 4)[4:])
            if not body.getvalue():
                continue
            _, (descriptor, (_, fields)) = decode_item(body)
            if descriptor == expected_descriptor:
                return fields, body
            if descriptor in (DETACH, END, CLOSE):
                raise RuntimeError(f"the broker closed the link: {fields}")

    def attach_link(self, queue: str, *, is_receiver: bool) -> None:
        address, capability = ("string", queue), ("symbol", "queue")
        source = describe_list(SOURCE, address, *[NULL] * 9, capability)
        target = describe_list(TARGET, address, *[NULL] * 5, capability)
        link = ("string", "plain"), ("uint", 0), ("boolean", is_receiver), NULL, NULL
        self.write_frame(ATTACH, *link, source, target, NULL, NULL, ("uint", 0))
        self.read_frame(ATTACH if is_receiver else FLOW)

    def send_record(self, queue: str, record: Record) -> None:
        if self.sent_count == 0:
            self.attach_link(queue, is_receiver=False)
        delivery = ("uint", self.sent_count), ("binary", str(self.sent_count))
        self.write_frame(
            TRANSFER, ("uint", 0), *delivery, ("uint", 0), payload=encode_record(record)
        )
        self.sent_count += 1
        fields, _ = self.read_frame(DISPOSITION)
        if fields[4][1][0] != ACCEPTED:
            raise RuntimeError(f"transfer to {queue} was not accepted: {fields}")

    def receive_records(self, queue: str, count: int) -> Iterator[Record]:
        self.attach_link(queue, is_receiver=True)
        self.write_frame(FLOW, NULL, *[("uint", number) for number in (1000, 0, 1000, 0, 0, count)])
        for _ in range(count):
            yield decode_record(self.read_frame(TRANSFER)[1])
