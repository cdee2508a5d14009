"""The wire format between the engine and its worker: a length prefix, then a pickle."""

from __future__ import annotations

import os
import pickle
from typing import Any, Literal, NamedTuple

_LENGTH_BYTES = 4


class WorkerReply(NamedTuple):
    """A reply of the worker. `content` is the value if `kind` is "value", or else a message."""

    kind: Literal["value", "refused", "invalid", "missing"]
    content: Any


def send_message(file_descriptor: int, data: bytes) -> None:
    """Write the pickle `data` to `file_descriptor`, preceded by its length."""
    unsent = memoryview(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
    while unsent:
        unsent = unsent[os.write(file_descriptor, unsent) :]


def receive_message(file_descriptor: int) -> Any:
    """Read and unpickle one message. Raise `EOFError` if the other end has closed."""
    length = int.from_bytes(_read_exactly(file_descriptor, _LENGTH_BYTES), "little")
    return pickle.loads(_read_exactly(file_descriptor, length))


def _read_exactly(file_descriptor: int, byte_count: int) -> bytes:
    data = b""
    while len(data) < byte_count:
        if not (chunk := os.read(file_descriptor, byte_count - len(data))):
            raise EOFError
        data += chunk
    return data
