class OptionError(ValueError):
    """An option has a value that is not allowed, or there is no such option."""

    @classmethod
    def of(cls, name: str, value: object, allowed: str) -> "OptionError":
        return cls(f"{name}={value!r} is not allowed: use {allowed}")


class ProbeError(RuntimeError):
    """The probe could not be built or loaded. The message says why, and what to do."""


class InheritedLock(ProbeError):
    def __init__(self) -> None:
        super().__init__("this process was forked while another thread held a lock inside torch")


class QueryError(ValueError):
    """A statement that is not one read-only query."""
