"""The tables as JSON, which is how the job sends them and how they are stored."""

import functools
from typing import Any

import msgspec

from otelprof.tables.site import NO_SITE, Site


def site_to_json(site: Site) -> tuple[str, int, str] | None:
    return (site.file, site.line, site.function) if site else None


def site_from_json(kind: type, value: Any) -> Site:
    """msgspec turns the errors into its own, which say where the value is."""
    return NO_SITE if value is None else _checked_site(*value)


@functools.lru_cache(maxsize=4096, typed=True)
def _checked_site(file: object, line: object, function: object) -> Site:
    if not (isinstance(file, str) and isinstance(function, str) and type(line) is int and 0 <= line < 2**32):
        raise TypeError("a site is a file, a line and a function")
    return Site(file, line, function)


ENCODER = msgspec.json.Encoder(enc_hook=site_to_json)


@functools.cache
def decoder(kind: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(kind, dec_hook=site_from_json)
