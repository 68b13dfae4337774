"""Formats 1 and 2 kept some facts only in the words of an incident's explanation."""

import re
from typing import Any

# The time that these patterns take grows with the square of a text's length.
_LONGEST_SENTENCE = 4096
_PEER_ERROR = re.compile(
    r"^\S*(Dist\w*Error|RuntimeError)\b.*(gloo|nccl|by peer|broken pipe|barrier)", re.IGNORECASE
)


def take_fields(stored: dict[str, Any]) -> None:
    if (step := stored.get("open_step")) and step["handling"]:
        step["waits_for_ranks"] = bool(_PEER_ERROR.search(step["handling"][:_LONGEST_SENTENCE]))
    for incident in stored["incidents"]:
        text = incident["explanation"][:_LONGEST_SENTENCE]
        incident["waits_for_ranks"] = bool(re.search(r"^no activity .* in (gloo|nccl|xccl|ucc|mpi):", text))
        incident["waits_for_ranks"] |= incident["kind"] == "error" and bool(_PEER_ERROR.search(text))
        if found := re.search(r" at (\S+:\d+ in \S+)$", text):
            incident["site"] = incident.get("site") or found[1]
        if found := re.search(r"killed by (\w+)$", text):
            incident["signal"] = found[1]
        if found := re.match(r"out of memory on ([\w:]*\w)", text):
            incident["memory"] = {"device": found[1]}
