"""NATS JetStream. A record has `body` and the header lines."""

import json
from base64 import b64decode
from collections.abc import Iterator
from urllib.parse import SplitResult

from connection import Connection, Record

INBOX = "_INBOX.plain"


class Client(Connection):
    def __init__(self, url: SplitResult) -> None:
        super().__init__(url)
        options = {"user": self.user, "pass": self.password, "headers": True, "verbose": False}
        self.write_bytes(f"CONNECT {json.dumps(options)}\r\nSUB {INBOX} 1\r\n".encode())

    def send_request(self, subject: str, headers: str, body: str) -> Record:
        headers = f"NATS/1.0\r\n{headers}\r\n"
        sizes = f"{len(headers)} {len(headers) + len(body)}"
        self.write_bytes(f"HPUB {subject} {INBOX} {sizes}\r\n{headers}{body}\r\n".encode("latin-1"))
        while not (line := self.read_until(b"\r\n")).startswith(b"MSG"):
            if line.startswith(b"-ERR"):
                raise RuntimeError(f"server error: {line!r}")
        response = json.loads(self.read_until(b"\r\n"))
        if "error" in response:
            raise RuntimeError(f"request to {subject} failed: {response}")
        return response

    def send_record(self, queue: str, record: Record) -> None:
        body = record.pop("body")
        headers = "".join(f"{name}: {value}\r\n" for name, value in record.items())
        self.send_request(queue, headers, body)

    def receive_records(self, queue: str, count: int) -> Iterator[Record]:
        """The stream must already hold the messages, from sequence 1."""
        subject = f"$JS.API.STREAM.MSG.GET.{queue.replace('.', '~')}"
        for sequence in range(1, count + 1):
            stored = self.send_request(subject, "", json.dumps({"seq": sequence}))["message"]
            headers, body = (b64decode(stored[part]).decode("latin-1") for part in ("hdrs", "data"))
            record = dict(line.split(": ", 1) for line in headers.split("\r\n")[1:-2])
            yield record | {"body": body}
