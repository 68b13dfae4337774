"""OTLP over HTTP. The SDK's exporters have no public call that takes encoded bytes."""

import contextlib
import email.utils
import gzip
import time
import zlib

import requests
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from otelprof.core.settings import Endpoint
from otelprof.core.version import __version__
from otelprof.export.otlp.transport import (
    Undelivered,
    Unsupported,
    certificates_of,
    headers_of,
    provided_credentials,
    rejected_in,
    with_reason,
)

_RETRYABLE = (429, 502, 503, 504)
_UNSUPPORTED = (404, 405, 501)
_COMPRESSORS = {"none": bytes, "gzip": lambda body: gzip.compress(body, 6), "deflate": zlib.compress}


class Transport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._session: requests.Session = provided_credentials(endpoint) or requests.Session()
        self._session.headers.update({"User-Agent": f"otelprof/{__version__}", **headers_of(endpoint)})
        self._session.headers["Content-Type"] = "application/x-protobuf"
        if endpoint.compression != "none":
            self._session.headers["Content-Encoding"] = endpoint.compression
        self._certificates = certificates_of(endpoint)
        if self._certificates.client:
            self._session.cert = (self._certificates.client, self._certificates.client_key)

    def send(self, request: bytes) -> int:
        try:
            response = self._session.post(
                self._endpoint.url,
                _COMPRESSORS[self._endpoint.compression](request),
                timeout=self._endpoint.timeout,
                # Given here, it wins over REQUESTS_CA_BUNDLE.
                verify=self._certificates.trusted or None,
                allow_redirects=False,
            )
        except (OSError, ValueError) as error:
            # Only the type: the message of a bad header holds its value.
            lost = isinstance(
                error, requests.ConnectionError | requests.Timeout | requests.exceptions.ChunkedEncodingError
            )
            raise Undelivered("unreachable", type(error).__name__, 0 if lost else None) from None
        status = response.status_code
        if 200 <= status < 300:
            return rejected_in(response.content)
        detail = with_reason(f"HTTP {status}", _reason_in(response), self._endpoint)
        if status in _RETRYABLE:
            raise Undelivered("throttled", detail, _seconds(response.headers.get("Retry-After", "")))
        raise (Unsupported if status in _UNSUPPORTED else Undelivered)("refused", detail)

    def close(self) -> None:
        self._session.close()


def _reason_in(response: requests.Response) -> str:
    """A collector answers with a `Status`, and a proxy in front of it with text."""
    if "protobuf" not in response.headers.get("Content-Type", ""):
        return response.text
    with contextlib.suppress(DecodeError):
        return str(Status.FromString(response.content).message)
    return ""


def _seconds(retry_after: str) -> float:
    if retry_after.strip().isdecimal():
        return int(retry_after[:12])
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return 0
