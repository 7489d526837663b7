"""The log of a job, as JSON Lines, and its picture."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from ferrule_ep_training.places import LocalPlace, Place

METRICS_FILE = "metrics.jsonl"
CURVE_FILE = "loss.svg"
_WIDTH = 720
_HEIGHT = 400
_LEFT = 64
_RIGHT = 696
_TOP = 40
_BOTTOM = 352
_POINTS = 400


def read_metrics(path: Path | Place) -> list[dict[str, Any]]:
    """A job that was killed may have left half a line at the end."""
    place = Place.of(path)
    return [json.loads(line) for line in place.read_bytes().split(b"\n")[:-1]] if place.is_file() else []


class MetricsLog:
    """It forgets what happened after the checkpoint at `step`."""

    def __init__(self, path: Path | Place, step: int) -> None:
        self._place = Place.of(path)
        self._lines = [json.dumps(row) + "\n" for row in read_metrics(path) if row["step"] <= step]
        self._place.write_text("".join(self._lines))

    def add(self, row: dict[str, Any]) -> None:
        line = json.dumps({key: x if math.isfinite(x) else None for key, x in row.items()}) + "\n"
        if isinstance(self._place, LocalPlace):
            with self._place.path.open("a") as file:
                file.write(line)
        else:
            self._lines.append(line)

    def flush(self) -> None:
        """A store cannot append, so it gets the whole log with each checkpoint."""
        if not isinstance(self._place, LocalPlace):
            self._place.write_text("".join(self._lines))


def _ticks(top: float) -> list[float]:
    """Round numbers from 0 to at least `top`."""
    unit = 10 ** math.floor(math.log10(top / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= top)
    return [gap * n for n in range(math.ceil(top / gap) + 1)]


def loss_curve(rows: list[dict[str, Any]]) -> str:
    """An SVG picture. Long runs show the mean of neighbouring steps."""
    training = np.array([(row["step"], row["loss"]) for row in rows if "loss" in row]).reshape(-1, 2)
    training = np.array(
        [part.mean(0) for part in np.array_split(training, min(len(training), _POINTS) or 1) if len(part)]
    )
    held_out = [(row["step"], row["eval_loss"]) for row in rows if math.isfinite(row.get("eval_loss") or math.nan)]
    losses = [loss for _, loss in (*training, *held_out)]
    steps = _ticks(max([row["step"] for row in rows] + [5]))
    levels = _ticks(max([*map(abs, losses), 1e-6]))
    low = -levels[-1] if min(losses, default=0) < 0 else 0

    def place(step: float, loss: float) -> tuple[str, str]:
        across = step / steps[-1]
        up = (loss - low) / (levels[-1] - low)
        return f"{_LEFT + across * (_RIGHT - _LEFT):.1f}", f"{_BOTTOM - up * (_BOTTOM - _TOP):.1f}"

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for level in [*levels, *(-level for level in levels[1:] if low)]:
        y = place(0, level)[1]
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y}" dy="4" text-anchor="end">{level:g}</text>')
    parts += [f'<text x="{place(n, 0)[0]}" y="{_BOTTOM + 18}" text-anchor="middle">{n:g}</text>' for n in steps]
    parts.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 10}" text-anchor="middle">step</text>')
    series: list[tuple[str, str, Any]] = [("training loss", "#1f6fb2", training)]
    if held_out:
        series.append(("evaluation loss", "#c2500a", held_out))
    for number, (name, colour, points) in enumerate(series):
        line = " ".join(",".join(place(*point)) for point in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts.append(f'<text x="{_LEFT + 120 * number}" y="24" fill="{colour}">{name}</text>')
    parts += ['<circle cx="{}" cy="{}" r="3" fill="#c2500a"/>'.format(*place(*point)) for point in held_out]
    frame = (
        f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    )
    return "\n".join([f"<svg {frame}>", *parts, "</svg>\n"])
