"""Remote procedure calls over TCP. A message holds only JSON and a flat fp32 tensor, so it cannot execute code."""

import hmac
import json
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from trainyard.training.worker_group import MembershipChangedError

_LENGTH_PREFIX = struct.Struct("<QQ")  # the header's bytes and the tensor's elements
_POLL_SECONDS = 0.05
_CONNECT_TIMEOUT_SECONDS = 20
_TRANSFER_TIMEOUT_SECONDS = 900


class RpcAddress(NamedTuple):
    """The endpoint of a server. `token` authenticates clients, and is sent only to members of the worker group."""

    host: str
    port: int
    token: str


class RpcMessage(NamedTuple):
    """A request or response. `tensor` is empty if the sender passed none."""

    header: Any
    tensor: Tensor


class RpcConnection:
    """One end of a connection. Socket errors and timeouts raise `MembershipChangedError`.

    A blocked transfer periodically calls `raise_if_interrupted`, which can abort the transfer.
    """

    def __init__(self, tcp_socket: socket.socket, raise_if_interrupted: Callable[[], None]) -> None:
        self._socket = tcp_socket
        self._raise_if_interrupted = raise_if_interrupted
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tcp_socket.settimeout(_POLL_SECONDS)

    @classmethod
    def connect(cls, address: RpcAddress, raise_if_interrupted: Callable[[], None]) -> Self:
        """Connect to the server at `address`, and send its token."""
        try:
            tcp_socket = socket.create_connection((address.host, address.port), timeout=_CONNECT_TIMEOUT_SECONDS)
            connection = cls(tcp_socket, raise_if_interrupted)
        except OSError as error:
            raise MembershipChangedError(f"cannot connect to the RPC server at {address.host}: {error}") from None
        connection._transfer_all(tcp_socket.send, address.token.encode())
        return connection

    def verify_token(self, expected_token: str) -> bool:
        """Read the client's token, and return whether it equals `expected_token`."""
        return hmac.compare_digest(self._read_bytes(len(expected_token)), expected_token.encode())

    def send(self, header: object, tensor: Tensor | None = None) -> None:
        """Send a JSON-serializable `header` and an optional flat fp32 CPU `tensor`."""
        encoded_header = json.dumps(header).encode()
        payload = torch.empty(0) if tensor is None else tensor
        self._transfer_all(self._socket.send, _LENGTH_PREFIX.pack(len(encoded_header), len(payload)) + encoded_header)
        self._transfer_all(self._socket.send, payload.view(torch.uint8).numpy())

    def receive(self) -> RpcMessage:
        """Block until the next message has arrived."""
        header_bytes, element_count = _LENGTH_PREFIX.unpack(self._read_bytes(_LENGTH_PREFIX.size))
        header = json.loads(self._read_bytes(header_bytes))
        tensor = torch.empty(element_count)
        self._transfer_all(self._socket.recv_into, tensor.view(torch.uint8).numpy())
        return RpcMessage(header, tensor)

    def close(self) -> None:
        self._socket.close()

    def _read_bytes(self, byte_count: int) -> bytearray:
        content = bytearray(byte_count)
        self._transfer_all(self._socket.recv_into, content)
        return content

    def _transfer_all(self, transfer: Callable[[memoryview], int], buffer: Any) -> None:
        """Call `transfer`, the socket's `send` or `recv_into`, until it has processed all of `buffer`."""
        remaining = memoryview(buffer)
        deadline = time.monotonic() + _TRANSFER_TIMEOUT_SECONDS
        while remaining:
            try:
                if not (byte_count := transfer(remaining)):
                    raise ConnectionResetError("the peer closed the connection")
                remaining = remaining[byte_count:]
            except OSError as error:
                is_poll_timeout = isinstance(error, TimeoutError) and not error.errno  # a TCP timeout has an errno
                if not is_poll_timeout or time.monotonic() > deadline:
                    raise MembershipChangedError(f"the RPC connection to another worker failed: {error}") from None
                self._raise_if_interrupted()


class RpcServer:
    """Responds to each request `[name, *arguments]` with `handlers[name](*arguments)`, on one thread per client.

    If the request includes a tensor, the handler receives the tensor as its first argument.
    """

    def __init__(self, host: str, handlers: Mapping[str, Callable[..., object]]) -> None:
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = RpcAddress(host, self._listener.getsockname()[1], secrets.token_hex(16))
        self._handlers = handlers
        self._is_closed = False
        threading.Thread(target=self._accept_clients, daemon=True).start()

    def close(self) -> None:
        """Stop accepting clients. Each open connection closes when it next blocks."""
        self._is_closed = True
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # unblocks accept()

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise MembershipChangedError

    def _accept_clients(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve_client, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve_client(self, tcp_socket: socket.socket) -> None:
        with tcp_socket, suppress(MembershipChangedError, OSError):
            connection = RpcConnection(tcp_socket, self._raise_if_closed)
            if not connection.verify_token(self.address.token):
                return
            while True:
                (name, *arguments), tensor = connection.receive()
                if len(tensor):
                    arguments.insert(0, tensor)
                result = self._handlers[name](*arguments)
                if isinstance(result, Tensor):
                    connection.send(None, result)
                else:
                    connection.send(result)
