"""HTTP on loopback."""

import json
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_PIECE = 32_768


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: object


@dataclass
class Reply:
    """`cut` drops the connection halfway through the body, after `stall` seconds of silence.

    `link` is given the size of each piece of the body before it is sent, and `done` is called after the last.
    """

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut: bool = False
    stall: float = 0
    link: Callable[[int], object] = lambda size: None
    done: Callable[[], object] = lambda: None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url, size = urlsplit(self.path), int(self.headers.get("Content-Length") or 0)
        body = self.rfile.read(size) or None
        if body and "json" in self.headers.get("Content-Type", ""):
            body = json.loads(body)
        request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers, body)
        self.server.requests.append(request)
        reply = self.server.respond(request)
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        body = b"" if self.command == "HEAD" else content[: len(content) // 2] if reply.cut else content
        pieces = [body[start : start + _PIECE] for start in range(0, len(body), _PIECE)]
        with suppress(OSError):
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(content), **reply.headers}.items():
                self.send_header(name, str(value))
            if not pieces:
                reply.done()
            self.end_headers()
            for piece in pieces:
                reply.link(len(piece))
                if piece is pieces[-1]:  # Before the client can know it.
                    reply.done()
                self.wfile.write(piece)
        reply.done()
        time.sleep(reply.stall)
        self.close_connection |= reply.cut

    do_GET = do_HEAD = do_POST = answer  # noqa: N815

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        pass


@contextmanager
def serve(respond):
    """A server that answers each `Request` with `respond`'s `Reply`. It has `url` and `requests`."""
    server = _Server(("127.0.0.1", 0), _Handler)
    server.respond, server.requests, server.url = respond, [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def file_reply(path, request):
    if not path.is_file():
        return Reply(status=404)
    wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))
    if not wanted:
        return Reply(path.read_bytes(), headers={"Accept-Ranges": "bytes"})
    size = path.stat().st_size
    first = int(wanted[1]) if wanted[1] else size - int(wanted[2])
    last = min(int(wanted[2]), size - 1) if wanted[1] and wanted[2] else size - 1
    if first > last:
        return Reply(status=416)
    with path.open("rb") as file:
        file.seek(first)
        return Reply(file.read(last + 1 - first), 206, {"Content-Range": f"bytes {first}-{last}/{size}"})


def serve_folder(folder):
    return serve(lambda request: file_reply(folder / request.path.lstrip("/"), request))


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
