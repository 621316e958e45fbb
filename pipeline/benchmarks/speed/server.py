"""A folder over HTTP on loopback, from a process of its own."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple


class Server(NamedTuple):
    """`counts` is shared with the server: the requests for rasters and samples so far, and the bytes sent for them."""

    url: str
    counts: Any


def _serve(folder: Path, delay: float, port: Any, counts: Any) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            time.sleep(delay)
            path = (folder / self.path.lstrip("/")).resolve()
            if not (path.is_relative_to(folder.resolve()) and path.is_file()):
                return self.send_error(404)
            size = path.stat().st_size
            wanted = self.headers.get("Range")
            first, last = map(int, wanted.removeprefix("bytes=").split("-")) if wanted else (0, size)
            count = min(last + 1, size) - first
            if path.suffix in (".tif", ".parquet"):
                with counts.get_lock():
                    counts[0] += 1
                    counts[1] += count if self.command == "GET" else 0
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(count))
            self.send_header("Content-Range", f"bytes {first}-{first + count - 1}/{size}")
            self.end_headers()
            if self.command == "GET":
                with path.open("rb") as file:
                    self.connection.sendfile(file, first, count)
            return None

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_: Any) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 512
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        port.put(server.server_port)
        server.serve_forever()


@contextmanager
def served(folder: Path, delay: float) -> Iterator[Server]:
    context = multiprocessing.get_context("spawn")
    port = context.Queue()
    counts = context.Array("q", 2)
    server = context.Process(target=_serve, args=(folder, delay, port, counts), daemon=True)
    server.start()
    try:
        yield Server(f"http://127.0.0.1:{port.get(timeout=60)}", counts)
    finally:
        server.kill()
