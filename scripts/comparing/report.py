"""A comparison as a Markdown table, and as a chart."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .matching import RISK, Comparison, Line


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(comparison: Comparison, before: str, after: str) -> str:
    lines, notes = comparison
    names = list(lines[0].case)
    rows = [[*names, f"t/s {before}", f"t/s {after}", "speed-up", f"{1 - RISK:.0%} interval", "change"]]
    for case, old, new, (ratio, interval) in lines:
        bounds, change = "unknown", ""
        if interval:
            bounds = "{:.3f} to {:.3f}".format(*interval)
            change = "faster" if interval[0] > 1 else "slower" if interval[1] < 1 else ""
        rows.append([*case.values(), f"{old:.2f}", f"{new:.2f}", f"{ratio:.3f}", bounds, change])
    rows = [[printable(cell).replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    text = [
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |" for row in rows
    ]
    if not all(line.speedup.interval for line in lines):
        notes = [*notes, "an interval needs two or more runs of each side; append further runs to the files"]
    return "\n".join(text + [""] * bool(notes) + [f"Note: {printable(note)}" for note in notes])


def plot(lines: Sequence[Line], before: str, after: str, path: Path) -> None:
    """Speed-up by micro-batch size, with one curve for each model, test and other setting."""
    import matplotlib
    from matplotlib.figure import Figure

    curves = defaultdict(list)
    for line in lines:
        case = dict(line.case)
        size = int(case.pop("n_ubatch"))
        label = ", ".join(
            value if key in ("model", "test") else f"{key} {value}" for key, value in case.items()
        )
        ratio, interval = line.speedup
        curves[printable(label)].append((size, ratio, *(interval or (ratio, ratio))))

    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        axes.axhline(1, color="gray", linewidth=1)
        for label, points in curves.items():
            sizes, ratios, lows, highs = zip(*sorted(points), strict=True)
            (curve,) = axes.plot(sizes, ratios, marker="o", label=label)
            axes.fill_between(sizes, lows, highs, color=curve.get_color(), alpha=0.15)
        ticks = sorted({size for points in curves.values() for size, *_ in points})
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
        axes.set(
            xlabel="micro-batch size (-ub)", ylabel="speed-up", title=printable(f"{after} over {before}")
        )
        axes.legend()
        figure.savefig(path, dpi=150)
