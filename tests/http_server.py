"""A loopback HTTP server with range requests and injectable failures."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STALL = "stall"


class RangeHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.directory / self.path.partition("?")[0].lstrip("/")
        if not path.is_file():
            return self.send_error(404)
        data, byte_range = path.read_bytes(), re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, end = (int(byte_range[1]), int(byte_range[2]) + 1) if byte_range else (0, len(data))
        if (failure := self.server.select_failure(start)) == STALL:
            self.server.has_stalled.set()
            return self.server.is_closing.wait(60)
        if failure:
            return self.send_error(failure)
        body = data[start:end]
        self.send_response(206 if byte_range else 200)
        if byte_range:
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)
        return None

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_directory(directory):
    """Yield the server. `server.select_failure(byte_offset)` returns an HTTP status, STALL or None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler) as server:
        server.directory, server.address = directory, f"127.0.0.1:{server.server_port}"
        server.select_failure = lambda byte_offset: None
        server.has_stalled, server.is_closing = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()
