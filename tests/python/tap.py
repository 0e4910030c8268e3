"""Stands between a node and the hub, with copies of their keys, and so sees all that they say."""

import contextlib
import json
import select
import socket
import ssl
import struct
import threading

import numpy as np

TEXT, BINARY = 1, 2


class Tap:
    """`meddle(head, upward)` may change a message, or cut the node off by raising OSError."""

    def __init__(self, home, node):
        self.received = []  # By the hub: each head, and the bytes of its files.
        self.meddle = lambda head, upward: None
        self.open = True
        self._home, self._node = home, node
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                with near, contextlib.suppress(OSError):
                    if self.open:
                        self._pass_on(near)

    def _secure(self, end, folder, protocol):
        context = ssl.SSLContext(protocol)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.load_cert_chain(self._home.path / folder / "identity.pem")
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return context.wrap_socket(end, server_side=protocol == ssl.PROTOCOL_TLS_SERVER)

    def _pass_on(self, near):
        far = socket.create_connection(("127.0.0.1", self._home.port))
        with (
            self._secure(far, f"nodes/{self._node}", ssl.PROTOCOL_TLS_CLIENT) as hub,
            self._secure(near, "hub", ssl.PROTOCOL_TLS_SERVER) as node,
        ):
            for source, target in ((node, hub), (hub, node)):
                header = b""
                while not header.endswith(b"\r\n\r\n"):
                    header += _read(source, 1)
                target.sendall(header)
            while True:
                ready = [end for end in (node, hub) if end.pending()]
                source = (ready or select.select([node, hub], [], [])[0])[0]
                self._pass_message(source, hub if source is node else node, source is node)

    def _pass_message(self, source, target, upward):
        kind, payload, is_last = None, b"", False
        while not is_last or kind is None:
            is_last, code, part = _read_frame(source)
            if code > BINARY:
                _write_frame(target, code, part, upward)
                if kind is None:
                    return
                is_last = False
            else:
                kind, payload = kind or code, payload + part
        if kind == TEXT:
            self.meddle(head := json.loads(payload), upward)
            payload = json.dumps(head).encode()
            if upward:
                self.received.append((head, bytearray()))
        elif upward:
            self.received[-1][1].extend(payload)
        _write_frame(target, kind, payload, upward)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def _read(end, count):
    data = b""
    while len(data) < count:
        if not (chunk := end.recv(count - len(data))):
            raise ConnectionError
        data += chunk
    return data


def _read_frame(end):
    first, second = _read(end, 2)
    if (size := second & 127) > 125:
        size = int.from_bytes(_read(end, 2 if size == 126 else 8))
    key = np.frombuffer(_read(end, 4) if second & 128 else bytes(4), np.uint8)
    payload = np.frombuffer(_read(end, size), np.uint8) ^ np.tile(key, size // 4 + 1)[:size]
    return bool(first & 128), first & 15, payload.tobytes()


def _write_frame(end, kind, payload, masked):
    size = len(payload)
    form, code = ("", size) if size < 126 else (("H", 126) if size < 65536 else ("Q", 127))
    header = struct.pack(f">BB{form}", 128 | kind, 128 * masked | code, *[size] * len(form))
    end.sendall(header + bytes(4 * masked) + payload)
