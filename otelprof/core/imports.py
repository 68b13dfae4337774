"""Calls a function once a module has been imported.

This runs as Python starts, so it imports nothing. The libraries that do this import `ssl`, after which gevent
can no longer patch it safely.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    OnImport = Callable[[ModuleType], None]


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[OnImport]] = {}
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Another import hook may ask all finders again. Python holds its import lock around this call.
        if not self.waiting.get(name) or name in self._finding:
            return None
        self._finding.add(name)
        try:
            specs = (
                each.find_spec(name, path, target) for each in sys.meta_path if hasattr(each, "find_spec")
            )
            spec = next(filter(None, specs), None)
        finally:
            self._finding.remove(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self.waiting[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any", waiting: "list[OnImport]") -> None:
        self._loader = loader
        self._waiting = waiting

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        spec: Any = module.__spec__
        if spec is not None and spec.loader is self:
            module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        while self._waiting:
            self._waiting.pop(0)(sys.modules.get(module.__name__, module))


_finder = _Finder()


def when_imported(name: str, on_import: "OnImport") -> "Callable[[], None]":
    """Never imports the module. Gives a function that withdraws the request."""
    waiting = _finder.waiting.setdefault(name, [])
    if (module := sys.modules.get(name)) is not None:
        on_import(module)
    # Python runs a `.pth` file twice where `lib64` links to `lib`.
    elif on_import not in waiting:
        waiting.append(on_import)
        if _finder not in sys.meta_path:
            sys.meta_path.insert(0, _finder)
    return lambda: waiting.remove(on_import) if on_import in waiting else None
