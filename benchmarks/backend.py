"""Takes OTLP over HTTP and discards it, and scrapes the given port every 5 s. A GET gives their counts."""

import contextlib
import json
import sys
import threading
import time
import urllib.request
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

traffic = {"exports": 0, "scrapes": 0}


class Discard(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        traffic["exports"] += 1
        self.answer(b"")

    def do_GET(self):
        self.answer(json.dumps(traffic).encode())

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Discard)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    headers = {"Accept": "application/openmetrics-text; version=1.0.0"}
    scrape = urllib.request.Request(f"http://127.0.0.1:{sys.argv[1]}/metrics", headers=headers)
    while True:
        time.sleep(5)
        # A copy of the job may end in the middle of its answer.
        with contextlib.suppress(OSError, HTTPException):
            urllib.request.urlopen(scrape, timeout=5).read()
            traffic["scrapes"] += 1
