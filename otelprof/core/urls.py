import re


def is_url(text: str) -> bool:
    """fsspec also takes chains, such as `zip://::s3://bucket/run.zip`."""
    return re.match(r"([a-zA-Z][\w+.-]*::)*[a-zA-Z][\w+.-]+://", text) is not None


def shown(url: str) -> str:
    """Without a user and password, and without a query, which may hold a signature."""
    return re.sub(r"^([\w+.:-]*?://)?.*@", r"\1", url, flags=re.DOTALL).partition("?")[0]
