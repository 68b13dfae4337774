"""Runs at URLs that fsspec opens."""

import contextlib
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from otelprof.core import log, urls
from otelprof.tables import SUMMARY_SUFFIX
from otelprof.tables.run import NoRun

_DOWNLOADS_AT_ONCE = 16


class StoreError(Exception):
    pass


@contextlib.contextmanager
def _without_secrets() -> Iterator[None]:
    """Each store's library has errors of its own, and their words may hold a key or a signed URL."""
    try:
        yield
    except ImportError as error:
        raise StoreError(str(error)) from None
    except Exception as error:
        raise StoreError(type(error).__name__) from None


class Store:
    """Names are relative to its URL. Everything raises `StoreError`."""

    def __init__(self, url: str) -> None:
        import fsspec

        with _without_secrets():
            try:
                self._files, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
            except ValueError:
                raise ImportError("fsspec knows no such kind of URL") from None
        self._root: str = root.rstrip("/")

    def _path(self, name: str) -> str:
        return posixpath.normpath(f"{self._root}/{name}") if name else self._root

    def put(self, name: str, content: bytes) -> None:
        """A reader sees the old content or the new."""
        path = self._path(name)
        with _without_secrets():
            # These are the object stores, which have no folders, and replace an object whole.
            if self._files.async_impl:
                self._files.pipe_file(path, content)
                return
            folder, file = posixpath.split(path)
            self._files.makedirs(folder, exist_ok=True)
            self._files.pipe_file(f"{folder}/.{file}.tmp", content)
            self._files.mv(f"{folder}/.{file}.tmp", path)

    def delete(self, name: str) -> None:
        with _without_secrets(), contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self._path(name))

    def get(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Its job may have deleted it to make room.
        with _without_secrets(), contextlib.suppress(FileNotFoundError):
            self._files.get_file(self._path(name), str(file))

    def written_at(self, name: str) -> float:
        with _without_secrets():
            return float(self._files.modified(self._path(name)).timestamp())

    def list(self) -> dict[str, Any]:
        """The files in it and in its folders, each with details that change when it does.

        A URL of one file gives the empty name.
        """
        with _without_secrets():
            if self._files.isfile(self._root):
                return {"": self._files.info(self._root)}
            if not (found := self._files.find(self._root, maxdepth=2, detail=True)):
                # `find` passes over errors.
                with contextlib.suppress(FileNotFoundError):
                    self._files.ls(self._root)
        names = {path.removeprefix(self._root).lstrip("/"): details for path, details in found.items()}
        return {name: details for name, details in names.items() if ".." not in name.split("/")}


class Copy:
    """A local copy of what is at a URL. Of a run, it has the summaries, and the rest once that is fetched."""

    def __init__(self, url: str, scratch: Path, every_run: bool) -> None:
        self._url, self._every_run = url, every_run
        name = PurePosixPath(urls.shown(url)).name
        self.path = scratch / (name if name.strip(".") else "run")
        self._listed: dict[str, Any] = {}
        self._copied: dict[str, Any] = {}

    def refresh(self) -> None:
        with self._explained():
            self._store = Store(self._url)
            self._listed = self._store.list()
            if not self._listed:
                raise NoRun(f"{urls.shown(self._url)} holds no run")
            summaries = [name for name in self._listed if name.endswith(SUMMARY_SUFFIX)]
            runs = {posixpath.dirname(name): name for name in summaries}
            if len(runs) > 1 and not self._every_run:
                latest = max(runs, key=lambda run: self._store.written_at(runs[run]))
                summaries = [name for name in summaries if posixpath.dirname(name) == latest]
                log.say_once(self._url, f"this is {latest}, which wrote last of the {len(runs):,} runs there")
            self._download(summaries or list(self._listed))

    def fetch(self, start: Path, suffix: str) -> None:
        prefix = str(start).removeprefix(f"{self.path}/")
        with self._explained():
            self._download(
                [each for each in self._listed if each.startswith(prefix) and each.endswith(suffix)]
            )

    def _download(self, names: list[str]) -> None:
        changed = {name: self._listed[name] for name in names if self._copied.get(name) != self._listed[name]}
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
            list(threads.map(lambda name: self._store.get(name, self.path / name), changed))
        self._copied |= changed

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            raise NoRun(f"{urls.shown(self._url)} cannot be read ({error})") from None
