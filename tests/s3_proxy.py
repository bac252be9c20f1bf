"""A loopback proxy that records requests and injects failures.

It runs as a process, because rasterio holds the GIL during some requests.
"""

import http.client
import json
import random
import sys
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

LOOPBACK = "127.0.0.1"


class Request(NamedTuple):
    method: str
    path: str
    status: int
    response_size: int


@dataclass(frozen=True)
class Proxy:
    """Controls the process through files in `directory`."""

    directory: Path

    def reset_faults(self, failure_rate=0, refused_suffix=None):
        """`failure_rate` of the requests get status 500 or 503, as do uploads with `refused_suffix`."""
        (self.directory / "requests.jsonl").write_text("")
        (self.directory / "rules.partial").write_text(json.dumps([failure_rate, refused_suffix]))
        (self.directory / "rules.partial").replace(self.directory / "rules.json")

    def list_requests(self):
        lines = (self.directory / "requests.jsonl").read_text().split("\n")[:-1]
        return [Request(*json.loads(line)) for line in lines]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    rng = random.Random(0)

    def forward_request(self):
        directory, upstream_port = Path(sys.argv[1]), int(sys.argv[3])
        failure_rate, refused_suffix = json.loads((directory / "rules.json").read_text())
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_refused = refused_suffix and self.command == "PUT" and self.path.endswith(refused_suffix)
        if is_refused or self.rng.random() < failure_rate:
            status, content, headers = self.rng.choice((500, 503)), b"", {}
        else:
            connection = http.client.HTTPConnection(LOOPBACK, upstream_port, timeout=60)
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            status, content, headers = response.status, response.read(), dict(response.getheaders())
            connection.close()
        headers.pop("Transfer-Encoding", None)
        with (directory / "requests.jsonl").open("a") as log:
            log.write(json.dumps([self.command, self.path, status, len(content)]) + "\n")
        self.send_response_only(status)
        for header in ({"Content-Length": len(content)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


if __name__ == "__main__":
    _Server((LOOPBACK, int(sys.argv[2])), _Handler).serve_forever()
