"""The report's two charts, as inline SVG."""

import math
from collections.abc import Mapping, Sequence

from codemods.verify.probe.protocol import Measure
from codemods.verify.result import fails

_WIDTH, _HEIGHT = 480, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 466, 12, 184
_MOST_TICKS = 10

Series = Mapping[str, Sequence[float | None]]


def losses(series: Series) -> str:
    values = [value for line in series.values() for value in line if value is not None] or [0.0]
    spread = max(values) - min(values) or abs(values[0]) or 1.0
    unit = 10.0 ** math.floor(math.log10(spread / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if spread / (unit * factor) <= 5)
    first = math.floor(min(values) / step)
    ticks = [step * index for index in range(first, max(first + 1, math.ceil(max(values) / step)) + 1)]
    return _chart("Loss by step", series, {tick: f"{tick:.6g}" for tick in ticks}, set())


def errors(series: Mapping[str, Sequence[Measure | None]]) -> str:
    """On a log scale, with a line of its own at the bottom for no error at all."""
    finite = [m["error"] for line in series.values() for m in line if m and 0 < m["error"] < math.inf]
    top = max(0, math.ceil(math.log10(max(finite, default=1))))
    stride = max(2, math.ceil((top - math.log10(min(finite, default=1e-8))) / 5))
    powers = range(top, math.floor(math.log10(min(finite, default=1e-8))) - stride, -stride)
    zero = powers[-1] - stride

    def height(measure: Measure | None) -> float | None:
        return None if measure is None else min(top, math.log10(measure["error"])) if measure["error"] else zero

    ticks = {float(power): f"1e{power}" if power else "1" for power in powers} | {zero: "0"}
    failed = {(name, at) for name, line in series.items() for at, m in enumerate(line) if m and fails(m)}
    return _chart("Error by step", {name: list(map(height, line)) for name, line in series.items()}, ticks, failed)


def _chart(label: str, series: Series, ticks: dict[float, str], failed: set[tuple[str, int]]) -> str:
    steps = max(map(len, series.values()))

    def x(index: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (index + 0.5) / steps, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - min(ticks)) / (max(ticks) - min(ticks)), 1)

    shapes = [f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 3}" text-anchor="middle">step</text>']
    for value, text in ticks.items():
        shapes.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(value)}" y2="{y(value)}"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(value)}" dy="4" text-anchor="end">{text}</text>')
    for index in range(0, steps, math.ceil(steps / _MOST_TICKS)):
        shapes.append(f'<text x="{x(index)}" y="{_BOTTOM + 18}" text-anchor="middle">{index + 1}</text>')
    for name, line in series.items():
        points = {index: (x(index), y(value)) for index, value in enumerate(line) if value is not None}
        shapes.append(f'<g class="{name}"><polyline points="{" ".join(f"{a},{b}" for a, b in points.values())}"/>')
        shapes += [f'<circle cx="{a}" cy="{b}" r="3"/>' for a, b in points.values()]
        shapes += [
            f'<circle class="over" cx="{a}" cy="{b}" r="7"/>' for at, (a, b) in points.items() if (name, at) in failed
        ]
        shapes.append("</g>")
    key = "".join(f'<span class="{name}">{name}</span>' for name in series)
    key += '<span class="over">over the limit</span>' if failed else ""
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'
    return f'{svg}<p class="key">{key}</p>'
