"""The result as one HTML page that needs no script, font or network."""

import html
import math
import string
from pathlib import Path

from codemods.report.escaping import clean
from codemods.verify import charts
from codemods.verify.probe.protocol import Measure, Quantity
from codemods.verify.result import GRADIENTS, WEIGHTS, Result, describe, fails, tolerance_text, worst

_DECADES = 9  # An error bar spans from 1e-9 to 1.
_DIFF_CLASSES = {"--- ": "file", "+++ ": "file", "@@": "hunk", "+": "added", "-": "removed"}


def render(result: Result) -> str:
    here = Path(__file__).parent
    sections = [
        *(_section(e.title, f"<pre>{'<br>'.join(map(_text, e.lines))}</pre>") for e in result.excerpts),
        _list("fairscale itself is wrong here, which may be the cause", result.fairscale_faults),
        _list(*result.evidence()),
        _charts(result),
        _costs(result),
        _list("Differences in the first step that has any", result.differences_in_brief()),
        _table("Error by parameter", result.measures, {"Gradient": GRADIENTS, "Weights": WEIGHTS}),
        _table("Outputs", result.measures, {"Error": (Quantity.OUTPUT,)}),
        _list("Not compared", result.not_compared),
        _table("Saved data", result.measures, {"Error": (Quantity.SAVED,)}),
        _list("Notes", result.all_notes),
        _section("The change", f'<pre class="diff">{"".join(map(_diff_line, result.diff))}</pre>'),
    ]
    return string.Template((here / "report.html").read_text(encoding="utf-8")).substitute(
        style=(here / "report.css").read_text(encoding="utf-8"),
        tone=result.verdict.name.lower(),
        verdict=result.verdict.value.capitalize(),
        summary=_text(f"{result.summary} {result.scope}".strip()),
        command=_text(result.command),
        subject=_text(result.subject),
        sections="\n".join(filter(None, sections)),
    )


def _text(text: str) -> str:
    return html.escape(clean(text))


def _section(title: str, body: str) -> str:
    return f"<section><h2>{_text(title)}</h2>{body}</section>"


def _list(title: str, items: list[str]) -> str:
    return _section(title, f"<ul>{''.join(f'<li>{_text(item)}</li>' for item in items)}</ul>") if items else ""


def _charts(result: Result) -> str:
    if not (rows := result.rows()) or not result.comparison:
        return ""
    losses = {"original": [row.losses[0] for row in rows], "rewrite": [row.losses[1] for row in rows]}
    errors = {kind: [getattr(row, kind) for row in rows] for kind in ("loss", "gradients", "weights")}
    return (
        '<div class="pair">'
        + _section("Loss, averaged over ranks", charts.losses(losses))
        + _section("Largest relative error", charts.errors(errors))
        + f'</div><p class="quiet">{_text(tolerance_text(result.comparison))}</p>'
    )


def _costs(result: Result) -> str:
    rows = [
        f'<tr><th scope="row">{what}</th><td>{old}</td><td>{new}</td></tr>' for what, old, new in result.cost_rows()
    ]
    if not rows:
        return ""
    head = '<tr><td></td><th scope="col">Original</th><th scope="col">Rewrite</th></tr>'
    return _section("Cost", f"<table><thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>")


def _table(title: str, measures: list[Measure], columns: dict[str, tuple[Quantity, ...]]) -> str:
    named: dict[str, list[Measure]] = {}
    for measure in measures:
        if measure["name"] and any(measure["quantity"] in kinds for kinds in columns.values()):
            named.setdefault(measure["name"], []).append(measure)
    if not named:
        return ""
    rows = [
        f'<tr><th scope="row">{_text(name)}</th>{"".join(_cell(worst(own, *kinds)) for kinds in columns.values())}</tr>'
        for name, own in sorted(named.items(), key=lambda item: not any(map(fails, item[1])))
    ]
    head = "".join(f'<th scope="col">{column}</th>' for column in ["Name", *columns])
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    key = '<p class="quiet">The worst step and rank, on a log scale from 1e-9 to 1. The tick marks the limit.</p>'
    return _section(title, f'<div class="scrolls" tabindex="0">{table}</div>{key}')


def _cell(measure: Measure | None) -> str:
    if not measure:
        return "<td></td>"
    error = measure["error"]
    figure = "0" if not error else f"{error:.1e}" if math.isfinite(error) else "differs"
    marks = f'<i style="width:{_percent(error)}"></i><b style="left:{_percent(measure["limit"])}"></b>'
    hint = _text(f"Step {measure['step']}, {describe(measure)}")
    tone = "bad" if fails(measure) else "good"
    return f'<td class="{tone}" title="{hint}"><div><span>{figure}</span><span class="bar">{marks}</span></div></td>'


def _percent(error: float) -> str:
    return f"{100 * (1 + math.log10(min(1.0, max(error, 10.0**-_DECADES))) / _DECADES):.1f}%"


def _diff_line(line: str) -> str:
    kind = next((name for start, name in _DIFF_CLASSES.items() if line.startswith(start)), "same")
    return f'<span class="{kind}">{_text(line)}</span>'
