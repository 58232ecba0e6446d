"""A gate's decision in words, for a terminal, and in Markdown for a CI page."""

import re

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from tintproof.report.figures import count, points, span
from tintproof.report.gate import Check, Decision
from tintproof.report.terminal import finding_lines
from tintproof.runtime.files import public_name
from tintproof.runtime.text import plain

HEADERS = ("Attack", "Measure", "Value", "95% interval", "Limit", "Images", "Result")


def headline(decision: Decision) -> str:
    if decision.outcome == "passed":
        return "The gate passed."
    if decision.outcome == "failed":
        failed = sum(check.outcome == "failed" for check in decision.checks)
        why = f"{failed} of {count(len(decision.checks), 'check')}" if failed else "because the run is not valid"
        return f"The gate failed {why}."
    if gaps := [finding for finding in decision.findings if finding.prevents_passing]:
        return f"The gate cannot pass without evidence. {gaps[0].remedy}"
    undecided = [check for check in decision.checks if check.outcome == "undecided"]
    if any(check.subject.startswith("field") for check in undecided):
        remedies = [finding.remedy for finding in decision.findings if finding.code == "field-content"]
        remedy = remedies[0] if remedies else "More field photos, and more labeled images, narrow its interval."
        return f"The gate cannot decide on the field. {remedy}"
    needs = [check.images_needed for check in undecided]
    if None in needs:
        return "The gate cannot decide: a result sits on its limit, so more images may not help. Move the limit."
    needed = f"The gate cannot decide. About {max(filter(None, needs)):,} images would"
    if all(check.images >= decision.images for check in undecided):
        return f"{needed}, and the data has {decision.images:,}."
    return (
        f"{needed}, and the run used only part of the data. Give audit these same limits and it goes on until they "
        "are decided. An attack named with --attack takes more as in 'exposure:images=5000'."
    )


def cells(check: Check) -> tuple[str, ...]:
    limit = f"{'<=' if check.ceiling else '>='} {points(check.limit)}"
    measure = check.measure.replace("_", " ")
    return check.subject, measure, points(check.value), span(check.ci95), limit, f"{check.images:,}", check.outcome


def gate_view(decision: Decision) -> RenderableType:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for header in HEADERS:
        table.add_column(header, overflow="fold")
    styles = {"passed": "green", "undecided": "yellow", "failed": "red"}
    for check in decision.checks:
        *figures, outcome = cells(check)
        table.add_row(*map(plain, figures), plain(outcome, styles[outcome]))
    lead = plain(headline(decision), f"bold {styles[decision.outcome]}")
    return Group("", table, "", *finding_lines(decision.findings), lead)


def markdown(decision: Decision) -> str:
    table = [HEADERS, ["---"] * len(HEADERS), *(map(_escaped, cells(check)) for check in decision.checks)]
    findings = [f"- **{_escaped(finding.message)}** {_escaped(finding.remedy)}" for finding in decision.findings]
    blocks = [
        f"### tintproof: {_escaped(public_name(decision.model))}",
        f"**{headline(decision)}** Figures are in percent or points.",
        "\n".join(findings),
        "\n".join(f"| {' | '.join(row)} |" for row in table),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~@#])", r"\\\1", " ".join(text.split()))
