"""Kafka, through Produce v3 and Fetch v4. A record has `body`, `key` and `headers.NAME`."""

import io
import struct
import time
from collections.abc import Iterator

from connection import Connection, Record

PRODUCE, FETCH = (0, 3), (1, 4)
# The fields of a record batch between its length and its records.
BATCH_HEADER = struct.Struct(">ibIhiqqqhii")
CRC32C_POLYNOMIAL = 0x82F63B78


def compute_crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (CRC32C_POLYNOMIAL if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def encode_varint(number: int) -> bytes:
    zigzag, data = number << 1 ^ number >> 63, b""
    while zigzag > 0x7F:
        data += bytes([zigzag & 0x7F | 0x80])
        zigzag >>= 7
    return data + bytes([zigzag])


def read_varint(stream: io.BytesIO) -> int:
    zigzag = shift = 0
    while (byte := stream.read(1)[0]) > 0x7F:
        zigzag |= (byte & 0x7F) << shift
        shift += 7
    zigzag |= byte << shift
    return zigzag >> 1 ^ -(zigzag & 1)


def encode_field(text: str | None) -> bytes:
    return encode_varint(-1) if text is None else encode_varint(len(text)) + text.encode("latin-1")


def read_field(stream: io.BytesIO) -> str | None:
    length = read_varint(stream)
    return None if length < 0 else stream.read(length).decode("latin-1")


def read_numbers(stream: io.BytesIO, struct_format: str) -> tuple[int, ...]:
    return struct.unpack(struct_format, stream.read(struct.calcsize(struct_format)))


def encode_partition(topic: str) -> bytes:
    """Encodes a list of one topic, with a list of partition 0."""
    return struct.pack(f">ih{len(topic)}sii", 1, len(topic), topic.encode(), 1, 0)


def encode_batch(record: Record) -> bytes:
    data = bytes(3) + encode_field(record.pop("key", None)) + encode_field(record.pop("body"))
    data += encode_varint(len(record))
    for name, value in record.items():
        data += encode_field(name.removeprefix("headers.")) + encode_field(value)
    now_ms = int(time.time() * 1000)
    checked = struct.pack(">hiqqqhii", 0, 0, now_ms, now_ms, -1, -1, -1, 1)
    checked += encode_varint(len(data)) + data
    return struct.pack(">qiibI", 0, 9 + len(checked), -1, 2, compute_crc32c(checked)) + checked


def decode_batch(batch: io.BytesIO) -> Iterator[Record]:
    for _ in range(BATCH_HEADER.unpack(batch.read(BATCH_HEADER.size))[-1]):
        # The length, the attributes, the timestamp delta and the offset delta.
        for _ in range(4):
            read_varint(batch)
        key, body = read_field(batch), read_field(batch)
        headers = [
            (f"headers.{read_field(batch)}", read_field(batch)) for _ in range(read_varint(batch))
        ]
        yield dict(headers) | {"body": body} | ({} if key is None else {"key": key})


class Client(Connection):
    """Uses partition 0 only, so the topic must have one partition."""

    def send_request(self, api: tuple[int, int], topic: str, body: bytes) -> io.BytesIO:
        """Returns the response, positioned after the partition's error code."""
        self.write_bytes(struct.pack(">ihhih", 10 + len(body), *api, 0, -1) + body)
        response = self.read_bytes(int.from_bytes(self.read_bytes(4)))
        stream = io.BytesIO(response.partition(encode_partition(topic))[2])
        [error_code] = read_numbers(stream, ">h")
        if error_code != 0:
            raise RuntimeError(f"request {api} for {topic} failed with error code {error_code}")
        return stream

    def send_record(self, queue: str, record: Record) -> None:
        batch = encode_batch(record)
        body = struct.pack(">hhi", -1, -1, 60_000) + encode_partition(queue)
        self.send_request(PRODUCE, queue, body + struct.pack(">i", len(batch)) + batch)

    def receive_records(self, queue: str, count: int) -> Iterator[Record]:
        offset = 0
        while offset < count:
            body = struct.pack(">iiiib", -1, 60_000, 1, 1 << 20, 0) + encode_partition(queue)
            stream = self.send_request(FETCH, queue, body + struct.pack(">qi", offset, 1 << 20))
            # The watermarks, the aborted transactions, the total size and the first base offset.
            *_, batch_length = read_numbers(stream, ">qqiiqi")
            for record in decode_batch(io.BytesIO(stream.read(batch_length))):
                offset += 1
                yield record
