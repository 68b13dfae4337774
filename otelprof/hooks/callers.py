"""The user's line from which a hook was reached."""

import sys
from collections.abc import Container
from types import CodeType, FrameType

from otelprof.core import identity
from otelprof.hooks.patch import Target

NO_SITE: identity.SiteFields = ("", 0, "")


def site_of(code: CodeType, line: int) -> identity.SiteFields:
    function = getattr(code, "co_qualname", code.co_name)
    return identity.clean(code.co_filename), line, identity.clean(function)


def package_of(module_name: object) -> str:
    package = module_name.partition(".")[0] if isinstance(module_name, str) else ""
    return "lightning" if package == "pytorch_lightning" else identity.clean(package)


def find(target: Target, skipped: Container[object] = ()) -> tuple[identity.SiteFields, list[str]]:
    """The user's innermost line outside the `skipped` code, and the packages in between, innermost first.

    No frame's variables are read: before Python 3.13 that would keep their values alive.
    """
    packages: list[str] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code not in skipped:
            # A script that comes in a package and runs with `python -m` has no other user's code.
            if target.interpreter.is_users(code.co_filename) or module == "__main__":
                return site_of(code, frame.f_lineno or 0), packages
            package = package_of(module)
            if package not in ("", "otelprof", "torch") and package not in sys.stdlib_module_names:
                packages.append(package)
        frame = frame.f_back
    return NO_SITE, packages
