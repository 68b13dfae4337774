"""Stack samples of the time that is in no usual step, as `native/totals/run_lines.h` sums them."""

from msgspec import Struct

from otelprof.tables.site import Site


class RunLine(Struct, array_like=True, gc=False):
    """The time for which a thread did one kind of thing at one line, in one part of the run."""

    # Empty where no line of the user's was at work, as in a server's event loop.
    site: Site
    # The innermost line, if that is a library's and stands out among those that `site` has called.
    library_site: Site
    phase: str
    # `import`; `load`, which builds a model or reads its weights; `run`; `native`, which runs without the
    # GIL; `blocked`, which is a wait inside a request's span; or `wait`.
    activity: str
    time_ns: int
    # The number of gaps between steps in which the line was seen.
    gaps: int = 0

    @property
    def is_before_session(self) -> bool:
        """Stands for the time until torch had been imported, of which nothing is sampled."""
        return not (self.site or self.library_site) and self.activity == "import"
