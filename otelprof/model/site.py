"""A site is a file's whole path, a line and a qualified function, as in `/job/model.py:12 in
Block.forward`.
"""

from typing import NamedTuple


class Site(NamedTuple):
    file: str
    line: int
    function: str

    @classmethod
    def of(cls, site: str) -> "Site":
        place, _, function = site.rpartition(" in ")
        file, _, line = place.rpartition(":")
        return cls(file, int(line) if line.isdecimal() else 0, function)


def function_of(site: str) -> str:
    """Without its line, as in `/job/train.py in main`."""
    file, _, function = Site.of(site)
    return f"{file} in {function}" if file else site


def shown(site: str, folders: int = 0) -> str:
    """A site or a function, with only so many of its folders, and without the functions around it."""
    place, separator, function = site.rpartition(" in ")
    return "/".join(place.split("/")[-1 - folders :]) + separator + function.rpartition("<locals>.")[2]


def told_apart(sites: list[str]) -> dict[str, str]:
    """Each is shown with as many folders as it takes to tell its file from the others."""
    files = {site: function_of(site) for site in sites}
    found = {}
    for site, own in files.items():
        alike = {other for other in files.values() if shown(other) == shown(own)}
        depths = range(own.count("/") + 1)
        enough = (n for n in depths if sum(shown(other, n) == shown(own, n) for other in alike) == 1)
        found[site] = shown(site, next(enough, 0))
    return found
