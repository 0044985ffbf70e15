"""Curves from records such as the lines of metrics.jsonl."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from potluck.errors import Error

_LOSSES = {"loss": "training", "eval_loss": "held out"}


def plot_records(
    runs: Mapping[str, Sequence[Mapping[str, Any]]],
    path: Path,
    *,
    curves: Mapping[str, str] = _LOSSES,
    x: str = "step",
    y_label: str = "loss",
) -> None:
    """Draw each key of `curves` against `x`, for each named run. The path's suffix picks the format.

    `curves` maps a key to its label. A record that lacks the key is left out of that curve.
    """
    try:
        from matplotlib.figure import Figure  # Not pyplot, which would look for a display.
    except ImportError:
        raise Error('A plot needs the matplotlib package. Install potluck with its "plot" extra.') from None
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    labels = []
    for name, records in runs.items():
        for key, label in curves.items():
            points = [(record[x], record[key]) for record in records if record.get(key) is not None]
            if points:
                style = {"marker": "o", "markersize": 4} if len(points) <= 40 else {"linewidth": 1}
                axes.plot(*zip(*points, strict=True), **style)
                labels.append(", ".join(filter(None, (name, label))))
    axes.set(xlabel=x, ylabel=y_label)
    axes.grid(alpha=0.3)
    if labels:
        for text in axes.legend(axes.lines, labels).get_texts():
            text.set_parse_math(False)
    figure.savefig(path)
