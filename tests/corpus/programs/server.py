"""An HTTP server that marks each request as a step, and four clients. One request misses a cache."""

import http.client
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

import otelprof
from benchmarks.real import stopwatch

model = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).eval()


def read_features():
    time.sleep(0.02)
    return torch.ones(1, 32, 128)


def refill_cache():
    time.sleep(0.6)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with stopwatch.step("request"), otelprof.step("request"), torch.inference_mode():
            if self.path == "/200":
                refill_cache()
            with otelprof.phase("data"):
                features = read_features()
            score = model(features).mean().item()
            otelprof.count("requests", 1)
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(str(score).encode())


def ask(number):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("GET", f"/{number}")
    return float(connection.getresponse().read())


with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(4) as clients:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    list(clients.map(ask, range(400)))
    server.shutdown()
