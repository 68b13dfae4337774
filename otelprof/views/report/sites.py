"""Sites as the page has them. `page/src/site.ts` has the same type."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from otelprof.tables.rows import grouped
from otelprof.tables.site import Site, folders_to_tell_apart


class ShortSite(Struct):
    """The file and the function are as short as they can be while different sites still differ."""

    file: str
    line: int
    function: str


def encode(data: object) -> bytes:
    """As JSON, in which each site is a `ShortSite`, and an unknown one is null."""
    sites: set[Site] = set()
    msgspec.json.encode(data, enc_hook=sites.add)
    return msgspec.json.encode(data, enc_hook=_shortened(filter(None, sites)).get)


def _shortened(sites: Iterable[Site]) -> dict[Site, ShortSite]:
    lines = grouped(sites, lambda site: site.whole_function)
    short = {}
    for namesakes in grouped(lines, str).values():
        by_file = grouped(namesakes, lambda function: Site(function.file, 0, ""))
        for file, folders in folders_to_tell_apart(by_file).items():
            for function in by_file[file]:
                name = function.short_function if len(by_file[file]) == 1 else function.function
                short.update(
                    {site: ShortSite(file.place(folders), site.line, name) for site in lines[function]}
                )
    return short
