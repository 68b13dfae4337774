"""Real backends on loopback, from the shipped files. Only addresses, folders and time windows differ."""

import contextlib
import json
import re
import shutil
import subprocess
import threading
import urllib.error
import urllib.parse
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from support.jobs import ROOT, eventually, fetch, free_port, program

DEPLOY = ROOT / "deploy/grafana"
_JAEGER_PORTS = (
    "admin.http.host-port collector.grpc-server.host-port collector.http-server.host-port "
    "http-server.host-port processor.jaeger-binary.server-host-port "
    "processor.jaeger-compact.server-host-port processor.zipkin-compact.server-host-port "
    "query.grpc-server.host-port"
)


def _sped_up(text, by):
    """Durations such as `5m`. Names such as `mean5m` stay."""
    milliseconds = {"s": 1000, "m": 60_000, "h": 3_600_000}
    return re.sub(r"(?<=[ \[])(\d+)([smh])\b", lambda m: f"{int(m[1]) * milliseconds[m[2]] // by}ms", text)


def _answers(url):
    with contextlib.suppress(OSError):
        try:
            return fetch(url) is not None
        except urllib.error.HTTPError as error:
            return error.code < 500


class Stack(contextlib.ExitStack):
    def __init__(self, folder, speed_up=120):
        super().__init__()
        self._speed_up = speed_up
        self.folder = folder
        self.alerts = []
        self.out = folder / "otelprof-out"
        # Prometheus watches only a folder that exists.
        (self.out / "targets").mkdir(parents=True)

    def _serve(self, ready, *command):
        log = self.enter_context(open(self.folder / "servers.log", "a"))  # noqa: SIM115
        process = self.enter_context(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))
        self.callback(process.kill)
        eventually(lambda: process.poll() is not None or _answers(ready))
        assert process.poll() is None, (self.folder / "servers.log").read_text()

    def start_jaeger(self):
        first = free_port(10)
        flags = [f"--{name}=127.0.0.1:{first + n}" for n, name in enumerate(_JAEGER_PORTS.split(), 2)]
        self.jaeger = f"http://127.0.0.1:{first}"
        own = [
            f"--query.http-server.host-port=127.0.0.1:{first}",
            f"--collector.zipkin.host-port=127.0.0.1:{first + 1}",
        ]
        self._serve(
            self.jaeger,
            program("jaeger-all-in-one"),
            *flags,
            *own,
            f"--reporter.grpc.host-port=127.0.0.1:{first + 3}",
        )
        # This Jaeger is older than its OTLP receiver.
        self.variables = {
            "OTELPROF_DIR": self.out,
            "OTEL_TRACES_EXPORTER": "zipkin_json",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://127.0.0.1:{first + 1}/api/v2/spans",
        }

    def _configured(self, name, changes):
        text = (DEPLOY / name).read_text()
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, str(new))
        (self.folder / name).write_text(text)
        return f"--config={name}"

    def start_jaeger_2(self):
        port = free_port(4)
        self.jaeger, self._jaeger_otlp = f"http://127.0.0.1:{port}", f"127.0.0.1:{port + 1}"
        changes = {
            "0.0.0.0:16686": f"127.0.0.1:{port}",
            "0.0.0.0:4317": self._jaeger_otlp,
            "/tmp/badger": self.folder / "badger",
        }
        self._serve(
            f"{self.jaeger}/api/services",
            program("jaeger"),
            self._configured("jaeger.yml", changes),
            # These two would listen on ports of their own choice.
            f"--set=extensions.jaeger_query.grpc.endpoint=127.0.0.1:{port + 2}",
            "--set=service.telemetry.metrics.level=none",
        )

    def start_collector(self):
        port = free_port(2)
        changes = {
            "127.0.0.1:4317": f"127.0.0.1:{port + 1}",
            "127.0.0.1:4318": f"127.0.0.1:{port}",
            "127.0.0.1:14317": self._jaeger_otlp,
            "http://127.0.0.1:9090": self.prometheus,
        }
        self._serve(
            f"http://127.0.0.1:{port}", program("otelcol"), self._configured("collector.yml", changes)
        )
        self.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_METRICS_EXPORTER": "otlp",
            "OTEL_METRIC_EXPORT_INTERVAL": 30_000 // self._speed_up,
        }

    def start_s3(self, key, secret):
        """Gives the variables with which s3fs reaches it. It has the bucket `bucket`."""
        port = free_port(8)
        user = {"name": "job", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        (self.folder / "weed").mkdir()
        parts = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        flags = (
            "-ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=127.0.0.1 -master.telemetry=false "
            "-s3.port.iceberg=0"
        )
        flags += (
            " -dir=weed -s3 -s3.config=s3.json -master.volumeSizeLimitMB=64 -volume.max=16 "
            "-master.raftHashicorp"
        )
        url = f"http://127.0.0.1:{port}"
        self._serve(
            url,
            program("weed"),
            "server",
            *flags.split(),
            *(f"-{each}={port + n}" for n, each in enumerate(parts)),
        )
        variables = {
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_ENDPOINT_URL": url,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        s3fs = pytest.importorskip("s3fs")
        self.s3 = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=url, use_listings_cache=False)
        self.s3.mkdir("bucket")
        # A new server holds up some of its first writes, until its volumes have had 15 s to join.
        self.s3.pipe_file("bucket/ready", bytes(2**16))
        eventually(lambda: "Created Volume 2" in (self.folder / "servers.log").read_text())
        return variables

    def search(self, service, tags):
        query = urllib.parse.urlencode({"service": service, "tags": json.dumps(tags), "limit": 100})
        traces = json.loads(fetch(f"{self.jaeger}/api/traces?{query}"))["data"] or []
        return [span for trace in traces for span in trace["spans"]]

    def _start_webhook(self):
        alerts = self.alerts

        class Hook(BaseHTTPRequestHandler):
            def do_POST(self):
                alerts.extend(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"])
                self.send_response(200)
                self.end_headers()

        server = self.enter_context(HTTPServer(("127.0.0.1", 0), Hook))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/"

    def _start_alertmanager(self):
        config, hook = (
            yaml.safe_load(_sped_up((DEPLOY / "alertmanager.yml").read_text(), self._speed_up)),
            self._start_webhook(),
        )
        for receiver in config["receivers"]:
            receiver["webhook_configs"] = [{"url": hook}]
        (self.folder / "alertmanager.yml").write_text(yaml.dump(config))
        address = f"127.0.0.1:{free_port()}"
        flags = [
            "--config.file=alertmanager.yml",
            f"--web.listen-address={address}",
            "--cluster.listen-address=",
            "--storage.path=alerts",
        ]
        self._serve(f"http://{address}/-/ready", program("prometheus-alertmanager"), *flags)
        return address

    def start_prometheus(self, shortens_ages=False):
        """With `shortens_ages`, limits in seconds on how long ago something happened are cut to a 30th."""
        config = (DEPLOY / "prometheus.yml").read_text().replace("127.0.0.1:9093", self._start_alertmanager())
        (self.folder / "prometheus.yml").write_text(
            config.replace("scrape_interval: 15s", "scrape_interval: 500ms")
        )
        for rules in shutil.copytree(DEPLOY / "rules", self.folder / "rules").iterdir():
            text = _sped_up(rules.read_text(), self._speed_up).replace(
                "time() - 1800", f"time() - {1800 // self._speed_up}"
            )
            ages = r"(?:(?<=> )|(?<=time\(\) - ))(120|180|300)\b"
            rules.write_text(re.sub(ages, lambda m: str(int(m[1]) // 30), text) if shortens_ages else text)
        address = f"127.0.0.1:{free_port()}"
        self.prometheus = f"http://{address}"
        flags = [
            "--config.file=prometheus.yml",
            f"--web.listen-address={address}",
            "--enable-feature=exemplar-storage",
            "--web.enable-remote-write-receiver",
            "--storage.tsdb.path=data",
        ]
        self._serve(f"{self.prometheus}/-/ready", program("prometheus"), *flags)

    def ask(self, path, **parameters):
        return json.loads(fetch(f"{self.prometheus}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))[
            "data"
        ]

    def trace(self, trace_id):
        """Its spans, or nothing if it has not arrived."""
        with contextlib.suppress(OSError):
            return json.loads(fetch(f"{self.jaeger}/api/traces/{trace_id}"))["data"][0]["spans"]
