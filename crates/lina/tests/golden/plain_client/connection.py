"""The socket and the record type that the clients share."""

import socket
from typing import Any
from urllib.parse import SplitResult, unquote

# Bytes are stored as Latin-1 text, which maps each byte to one character.
type Record = dict[str, Any]

TIMEOUT_SECONDS = 120


class Connection:
    def __init__(self, url: SplitResult) -> None:
        self.user = unquote(url.username or "")
        self.password = unquote(url.password or "")
        self.socket = socket.create_connection((url.hostname, url.port or 0), TIMEOUT_SECONDS)
        self.reader = self.socket.makefile("rb")

    def write_bytes(self, data: bytes) -> None:
        self.socket.sendall(data)

    def read_bytes(self, length: int) -> bytes:
        data = self.reader.read(length)
        if len(data) < length:
            raise EOFError(f"connection closed: expected {length} bytes, received {len(data)}")
        return data

    def read_until(self, delimiter: bytes) -> bytes:
        """Consumes `delimiter`, and returns the bytes before it."""
        data = b""
        while not data.endswith(delimiter):
            data += self.read_bytes(1)
        return data.removesuffix(delimiter)
