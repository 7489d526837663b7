"""An explanation as one HTML page."""

from __future__ import annotations

from html import escape
from importlib.resources import files
from string import Template

from ferrule.diagnosis.reports import CopyReport, NodeReport, SegmentReport

# Okabe and Ito's colours, which people with any colour vision tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")


def render(
    title: str, summary: list[str], segments: list[SegmentReport], copies: list[CopyReport], nodes: list[NodeReport]
) -> str:
    providers = dict.fromkeys(segment.provider for segment in segments)
    colours = {name: f'style="--colour: {_COLOURS[i % len(_COLOURS)]}"' for i, name in enumerate(providers)}
    diagram = []
    for number in range(len(segments) + 1):
        for copy in (copy for copy in copies if copy.before == number):
            route = escape(f"{copy.source} → {copy.target}")
            diagram.append(f'<li class="copy">copy {escape(copy.value)}<br>{route}</li>')
        for segment in segments[number : number + 1]:
            count = len(segment.nodes)
            noun = "node" if count == 1 else "nodes"
            diagram.append(
                f'<li><button class="segment" data-segment="{number}" aria-pressed="false" {colours[segment.provider]}>'
                f"<b>{number}: {escape(segment.provider)}</b><br>{count} {noun}</button></li>"
            )
    rows = []
    for node in nodes:
        marks = " ".join(f'<span class="provider" {colours[name]}>{escape(name)}</span>' for name in node.providers)
        numbers = " ".join(map(str, node.segments))
        cells = escape(node.name), escape(node.op), marks, numbers, escape(node.runs_as), escape(node.reason)
        rows.append(f'<tr data-segments="{numbers}">' + "".join(f"<td>{cell} </td>" for cell in cells) + "</tr>")
    headline, *others = summary
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=escape(title),
        summary="<br>".join(escape(line) for line in (headline, *others) if not line.startswith(" ")),
        diagram="\n".join(diagram),
        rows="\n".join(rows),
    )
