"""A chart of what each attack costs at each strength. The paper compares attacks without giving any."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tintproof.paper.figures import Picture
from tintproof.paper.pairs import strength
from tintproof.report.result import Report

# Okabe and Ito's colors, with shapes for print.
_STYLES = (("#0072b2", "o"), ("#d55e00", "s"), ("#009e73", "^"), ("#cc79a7", "D"))
_ROW_FILL = 0.7


def loss_chart(reports: dict[str, Report]) -> Picture:
    """`reports` are those of the undefended models, by title."""
    losses = {
        title: {
            f"{result.name} {strength(result)}".strip(): (result.relative_drop, *result.relative_drop_ci95)
            for result in report.attacks.values()
            if result.relative_drop is not None and result.relative_drop_ci95
        }
        for title, report in reports.items()
    }
    attacks = list(dict.fromkeys(attack for each in losses.values() for attack in each))
    figure = Figure((8.5, 1.2 + len(attacks) * (0.22 + 0.06 * len(reports))), dpi=110, layout="constrained")
    axes = figure.subplots()
    for number, ((title, each), (color, marker)) in enumerate(zip(losses.items(), _STYLES, strict=False)):
        offset = ((number + 0.5) / len(losses) - 0.5) * _ROW_FILL
        rows = [attacks.index(attack) + offset for attack in each]
        values, lows, highs = ([loss[part] for loss in each.values()] for part in range(3))
        axes.hlines(rows, lows, highs, color=color, linewidth=1.2)
        axes.plot(values, rows, marker, color=color, markersize=4.5, label=title)
    for row in range(0, len(attacks), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f1f3f6", linewidth=0, zorder=0)
    axes.set_yticks(range(len(attacks)), attacks)
    axes.set(xlabel="Share of clean accuracy lost", ylim=(len(attacks) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", color="#dfe3e9")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_STYLES), frameon=False)
    return Picture("Losses", "What each attack costs the models that have no defense, with 95% intervals", figure)
