"""STOMP on ActiveMQ and HornetQ. A record has `body` and the headers, still escaped.

Only a JMS bytes message has `content-length`.
"""

from collections.abc import Iterator
from urllib.parse import SplitResult

from connection import Connection, Record

DELIVERY_HEADERS = {
    "ack",
    "destination",
    "expires",
    "hqMessageId",
    "message-id",
    "receipt",
    "redelivered",
    "subscription",
    "timestamp",
}


class Client(Connection):
    def __init__(self, url: SplitResult) -> None:
        super().__init__(url)
        self.is_hornetq = url.scheme == "hornetq"
        self.queue_prefix = "jms.queue." if self.is_hornetq else "/queue/"
        login = {"login": self.user, "passcode": self.password}
        self.write_frame("CONNECT", {"accept-version": "1.2", "host": "localhost"} | login)
        self.read_frame("CONNECTED")

    def write_frame(self, command: str, headers: Record, body: str = "") -> None:
        lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
        self.write_bytes(f"{command}\n{lines}\n{body}\0".encode("latin-1"))

    def read_frame(self, expected_command: str) -> Record:
        command, *lines = self.read_until(b"\n\n").decode("latin-1").lstrip("\n").split("\n")
        record = dict(line.split(":", 1) for line in lines)
        body = self.read_bytes(int(record.get("content-length", 0))) + self.read_until(b"\0")
        if command != expected_command:
            raise RuntimeError(f"expected {expected_command}, received {command} {record} {body!r}")
        # HornetQ adds one length to every body, and a second one to a bytes message.
        if self.is_hornetq and sum(line.startswith("content-length:") for line in lines) == 1:
            del record["content-length"]
        return record | {"body": body.decode("latin-1")}

    def send_record(self, queue: str, record: Record) -> None:
        body = record.pop("body")
        headers = {"destination": self.queue_prefix + queue, "receipt": "1"}
        self.write_frame("SEND", headers | record, body)
        self.read_frame("RECEIPT")

    def receive_records(self, queue: str, count: int) -> Iterator[Record]:
        self.write_frame("SUBSCRIBE", {"destination": self.queue_prefix + queue, "id": "plain"})
        for _ in range(count):
            record = self.read_frame("MESSAGE")
            yield {name: value for name, value in record.items() if name not in DELIVERY_HEADERS}
