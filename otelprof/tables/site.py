"""A place in Python code."""

import os
import threading
import weakref
from collections.abc import Iterable


class Site:
    """A file's whole path, a line and a qualified function. Line 0 stands for the whole function.

    Equal sites are one object, so that thousands of rows share it, and comparing them runs no Python.
    """

    __slots__ = ("__weakref__", "file", "function", "line")
    _known: "weakref.WeakValueDictionary[tuple[str, int, str], Site]" = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    file: str
    line: int
    function: str

    def __new__(cls, file: str, line: int, function: str) -> "Site":
        key = file, line, function
        with cls._lock:
            site = cls._known.get(key)
            if site is None:
                site = cls._known[key] = super().__new__(cls)
                site.file, site.line, site.function = key
        return site

    def __reduce__(self) -> tuple[type, tuple[str, int, str]]:
        return Site, (self.file, self.line, self.function)

    def __bool__(self) -> bool:
        return self is not NO_SITE

    def __repr__(self) -> str:
        return f"Site({self.file!r}, {self.line}, {self.function!r})"

    def __str__(self) -> str:
        return self.shown()

    @property
    def whole_function(self) -> "Site":
        return Site(self.file, 0, self.function)

    @property
    def is_installed(self) -> bool:
        """The file is a package's, and so not the user's to edit."""
        return "/site-packages/" in self.file or "/dist-packages/" in self.file

    @property
    def short_function(self) -> str:
        """Without the functions around a nested one."""
        return self.function.rpartition("<locals>.")[2]

    def place(self, folders: int = 0) -> str:
        """As in `model.py:12`, with this many of the file's folders."""
        file = "/".join(self.file.split("/")[-1 - folders :])
        return f"{file}:{self.line}" if self.line else file

    def shown(self, folders: int = 0) -> str:
        """As in `model.py:12 in Block.forward`."""
        return " in ".join(filter(None, (self.place(folders), self.short_function)))

    def in_full(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" if self else ""


NO_SITE = Site("", 0, "")
# An exporter on a thread makes sites while the job forks, and the child must not inherit a held lock.
os.register_at_fork(
    before=Site._lock.acquire, after_in_parent=Site._lock.release, after_in_child=Site._lock.release
)


def folders_to_tell_apart(sites: Iterable[Site]) -> dict[Site, int]:
    """For each site, how many folders tell its function from those of the same name in other files."""
    functions = {site: site.whole_function for site in sites}
    needed = {}
    for site, function in functions.items():
        namesakes = {other for other in functions.values() if other.shown() == function.shown()} - {function}
        enough = (
            folders
            for folders in range(site.file.count("/") + 1)
            if all(other.shown(folders) != function.shown(folders) for other in namesakes)
        )
        needed[site] = next(enough, 0)
    return needed
