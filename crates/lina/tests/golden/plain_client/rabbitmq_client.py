"""AMQP 0-9-1 through pika. A record has `body`, the properties, and `headers.NAME`.

A header's value is a pair of its type letter and its value.
"""

from collections.abc import Iterator
from urllib.parse import SplitResult

import pika
from connection import Record
from pika.data import LongLong

DELIVERY_HEADERS = {"x-acquired-count", "x-delivery-count"}
TYPES = {"S": str, "d": float, "l": LongLong, "t": bool}


def encode_header(value: object) -> list[object]:
    if isinstance(value, bytes):
        return ["x", value.decode("latin-1")]
    letters = {python_type: letter for letter, python_type in TYPES.items()}
    return [letters[type(value)], value]


class Client:
    def __init__(self, url: SplitResult) -> None:
        self.channel = pika.BlockingConnection(pika.URLParameters(url.geturl())).channel()
        self.channel.confirm_delivery()

    def send_record(self, queue: str, record: Record) -> None:
        body = record.pop("body").encode("latin-1")
        headers = {}
        for field in [field for field in record if field.startswith("headers.")]:
            letter, value = record.pop(field)
            value = value.encode("latin-1") if letter == "x" else TYPES[letter](value)
            headers[field.removeprefix("headers.")] = value
        properties = pika.BasicProperties(headers=headers or None, **record)
        self.channel.basic_publish("", queue, body, properties, mandatory=True)

    def receive_records(self, queue: str, count: int) -> Iterator[Record]:
        deliveries = self.channel.consume(queue, auto_ack=True)
        for _ in range(count):
            _, properties, body = next(deliveries)
            record = {name: value for name, value in vars(properties).items() if value is not None}
            for name, value in record.pop("headers", {}).items():
                if name not in DELIVERY_HEADERS:
                    record[f"headers.{name}"] = encode_header(value)
            yield record | {"body": body.decode("latin-1")}
