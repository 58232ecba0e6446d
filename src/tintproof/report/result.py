"""The Report that users hold: an audit's figures and verdict, and the ways to look at them from Python."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import PrivateAttr

from tintproof.errors import InputError, some
from tintproof.report.html import in_a_frame, report_page
from tintproof.report.schema import AttackResult, CleanResult, Figures, Verdict
from tintproof.report.terminal import brief_text
from tintproof.report.verdict import verdict_of, worst_condition
from tintproof.stats.figures import INTERVALS, Accuracy
from tintproof.stats.rows import read_rows

_BROKEN_COLUMNS = ["attack", "trial", "image_id", "delta_e", "parameters"]


class Report(Figures):
    """The result of an audit. The terminal table, the page and the gate are views of it."""

    verdict: Verdict
    _rows: Path | pa.Table | None = PrivateAttr(None)

    @classmethod
    def of(cls, figures: Figures) -> "Report":
        return cls(**dict(figures) | {"verdict": verdict_of(figures)})

    @property
    def table(self) -> list[dict[str, Any]]:
        """A row for the clean images, and one for each attack and strength. `pandas.DataFrame` takes it as it is."""
        rows = [{"attack": "clean", "scope": None, "strength": None, **_columns(self.clean)}]
        for key, result in self.attacks.items():
            for part in result.parts:
                rows.append(
                    {"attack": key, "scope": result.scope, "strength": getattr(part, "label", None), **_columns(part)}
                )
        return rows

    @property
    def metrics(self) -> dict[str, float]:
        """Flat, and under names that MLflow and Weights & Biases accept. A sweep is at its worst strength."""
        metrics = {f"verdict/{outcome}": float(self.verdict.outcome == outcome) for outcome in ("holds", "breaks")}
        if self.mean:
            mean = {"mean_score": self.mean.score, "mean_drop": self.mean.drop, "mean_flip_rate": self.mean.flip_rate}
            metrics |= {f"conditions/{name}": value for name, value in mean.items() if value is not None}
        if worst := worst_condition(self.within("camera")):
            metrics[f"conditions/worst_{'drop' if self.labeled else 'flip_rate'}"] = worst.harm[0]
        results: dict[str, CleanResult | AttackResult] = {"clean": self.clean, **self.attacks}
        for key, result in results.items():
            figures = _columns(result) | {name: each.value for name, each in result.further.items()}
            metrics |= {
                f"{_plain(key)}/{_plain(name)}": float(value) for name, value in figures.items() if value is not None
            }
        return metrics

    def broken(self, attack: str, strength: str | None = None) -> list[str]:
        """The ids of the images that an attack broke: at one `strength` as `table` has it, or at any."""
        return sorted(row["image_id"] for row in self.broken_rows(attack, strength))

    def broken_rows(self, attack: str, strength: str | None = None) -> list[dict[str, Any]]:
        """For each broken image, the row of the mildest shift that broke it, with the `parameters` that replay it."""
        if attack not in self.attacks:
            raise InputError(f"This run has no attack '{attack}'. It has {some(self.attacks, 20)}.")
        sweep = self.attacks[attack].sweep
        if strength not in (None, *(labels := [level.label for level in sweep.levels] if sweep else [])):
            raise InputError(f"{attack} has no strength '{strength}'. It has {some(labels, 20) or 'none'}.")
        if self._rows is None:
            raise InputError("This report has no rows. Open its run folder with load_report.")
        rows = _broken_in(self._rows) if isinstance(self._rows, Path) else self._rows
        rows = rows.filter(pc.field("attack") == attack).sort_by([("delta_e", "descending"), ("trial", "descending")])
        rows = rows.filter(pc.field("trial") == labels.index(strength)) if strength else rows
        return list({row["image_id"]: row for row in rows.to_pylist()}.values())

    def with_rows(self, path: Path, keep: bool = False) -> "Report":
        """With `keep`, what `broken` needs is read now, for a file that will not last."""
        self._rows = _broken_in(path) if keep else path.resolve()
        return self

    def __eq__(self, other: object) -> bool:
        """Wherever their rows lie."""
        return isinstance(other, Report) and dict(self) == dict(other)

    def __repr__(self) -> str:
        return brief_text(self, self.verdict)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return in_a_frame(report_page(self, self.verdict))


def _broken_in(path: Path) -> pa.Table:
    return read_rows([path], _BROKEN_COLUMNS).filter(pc.field("delta_e").is_valid())


def _columns(scores: Accuracy) -> dict[str, Any]:
    columns: dict[str, Any] = {"images": scores.images}
    for name, interval in INTERVALS.items():
        low, high = getattr(scores, interval, None) or (None, None)
        columns |= {name: getattr(scores, name, None), f"{name}_low": low, f"{name}_high": high}
    return columns


def _plain(name: str) -> str:
    return "".join(letter if letter.isascii() and (letter.isalnum() or letter in "-.") else "_" for letter in name)
