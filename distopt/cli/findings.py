"""The lines of the doctor's report."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

_TOPIC_WIDTH = 14


@dataclass(frozen=True)
class Finding:
    """With a problem, jobs fail. With a warning they run, but not as well as they could."""

    topic: str
    text: str
    grade: Literal["ok", "warning", "problem"] = "ok"
    remedy: str = ""


def warning(topic: str, text: str, remedy: str) -> Finding:
    return Finding(topic, text, "warning", remedy)


def problem(topic: str, text: str, remedy: str) -> Finding:
    return Finding(topic, text, "problem", remedy)


def from_error(topic: str, error: Exception) -> Finding:
    """distopt's errors give the cause in one sentence, and then the remedy."""
    cause, _, remedy = str(error).partition(". ")
    return problem(topic, cause, remedy or "Mend this, and run the doctor again.")


def format_findings(findings: Iterable[Finding]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{finding.grade:<9}{finding.topic:<{_TOPIC_WIDTH}}{finding.text}")
        if finding.remedy:
            lines.append(textwrap.indent(f"Remedy: {finding.remedy}", " " * (9 + _TOPIC_WIDTH)))
    return "".join(f"{line}\n" for line in lines)
