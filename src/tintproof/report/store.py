"""The Report that users hold, and its run folder: writing it, reading it back, and a copy that is safe to publish."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import PrivateAttr

from tintproof.errors import InputError, some
from tintproof.report.html import in_a_frame, report_page
from tintproof.report.schema import AttackResult, CleanResult, Figures, Invocation, Provenance, Verdict
from tintproof.report.terminal import brief_text
from tintproof.report.verdict import verdict_of, worst_condition
from tintproof.runtime.files import PathLike, is_signed, public_name, read_stored
from tintproof.runtime.output_folders import FolderFormat, finish_interrupted_write
from tintproof.stats.figures import INTERVALS, Accuracy
from tintproof.stats.rows import CLEAN, SCHEMA, SCHEMA_VERSION, Rows, read_rows, write_rows
from tintproof.tasks import TASKS

_BROKEN_COLUMNS = ["attack", "trial", "image_id", "delta_e", "parameters"]

REPORT, ROWS, PAGE, COMPARISON_PAGE = "report.json", "rows.parquet", "report.html", "compare.html"
GATE_SUMMARY = "gate.md"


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


def is_comparison_page(path: Path) -> bool:
    return is_signed(path, b'<b class="brand">tintproof</b> From <b>')


def is_gate_summary(path: Path) -> bool:
    return is_signed(path, b"### tintproof: ")


def _recorded_files(folder: Path) -> list[str]:
    # Either one shows that the run is ours, so that it can be replaced when the other is damaged.
    signatures = {REPORT: b'"schema_version": 1,\n "', PAGE: b'<b class="brand">tintproof</b> Color audit'}
    if not any(is_signed(folder / name, signature) for name, signature in signatures.items()):
        return []
    added = {COMPARISON_PAGE: is_comparison_page, GATE_SUMMARY: is_gate_summary}
    return [REPORT, ROWS, PAGE, *(name for name, is_ours in added.items() if is_ours(folder / name))]


RUN_FOLDER = FolderFormat("run", REPORT, _recorded_files)


def write_report(report: Report, folder: Path) -> None:
    (folder / PAGE).write_text(report_page(report, report.verdict), "utf-8")
    (folder / REPORT).write_text(report.model_dump_json(indent=1), "utf-8", newline="\n")


def run_folder(run: PathLike) -> Path:
    """Accept a run's report.json in place of its folder."""
    return Path(run).parent if Path(run).name == REPORT else Path(run)


def load_report(run: PathLike) -> Report:
    """Read the report of a finished run. The verdict is drawn anew from its figures, so older runs have one too."""
    finish_interrupted_write(run_folder(run))
    path = run_folder(run) / REPORT
    if not path.is_file():
        raise InputError(f"{run} is not a finished run: it has no {REPORT}. Give a folder that audit wrote.")
    figures = read_stored(path, Figures, "Restore it, or audit again with --overwrite.", SCHEMA_VERSION)
    return Report.of(figures).with_rows(path.with_name(ROWS))


def rows_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_rows(run: PathLike, report: Report) -> Rows:
    """The rows that this report was scored from, and no others."""
    path = run_folder(run) / ROWS
    rows = Rows.in_file(path, TASKS[report.task])
    digest = report.provenance.rows_sha256
    if not (rows_digest(path) == digest if digest else _give_the_figures(rows, report)):
        raise InputError(f"{path} is from another run than the {REPORT} beside it. Restore it, or audit again.")
    return rows


def require_own_rows(run: PathLike, report: Report) -> None:
    """A report is enough on its own, but rows from another run beside it mean that the folder was mixed up."""
    if (run_folder(run) / ROWS).exists():
        open_rows(run, report)


def _give_the_figures(rows: Rows, report: Report) -> bool:
    """For reports that are older than the digest."""
    clean = rows.outcomes()
    if clean.image_count != report.images or (report.labeled and clean.right.mean() != report.clean.accuracy):
        return False
    for key, result in report.attacks.items():
        outcomes = rows.outcomes(key)
        if [trial.flipped.mean() for _, trial in outcomes.split_by(outcomes.trials)] != result.trial_flip_rates:
            return False
    return True


def published_ids(rows: Rows, by_content: bool = True) -> list[str]:
    """File names may name patients or customers, and a hash of one would confirm a guess. Contents pair runs too.

    Earlier releases published such hashes.
    """
    if not by_content:
        return [hashlib.blake2b(name.encode(), digest_size=10).hexdigest() for name in rows.image_ids]
    seen, ids = Counter[int](), []
    for digest in rows.clean["digest"].to_pylist():
        seen[digest] += 1
        ids.append(f"{digest}/{seen[digest]}")
    return ids


def publish_run(run: Path, folder: Path) -> None:
    """Its figures, without pictures, file names or paths."""
    report = load_report(run)
    reader, rows = open_rows(run, report), read_rows([run / ROWS])
    places = pc.index_in(rows["image_id"], reader.clean["image_id"])
    ids = dict(zip(reader.image_ids, published_ids(reader), strict=True))
    units = pa.array(reader.units.astype(str)).take(places)
    columns = dict(zip(rows.column_names, rows.columns, strict=True)) | {
        "image_id": pa.array(list(ids.values())).take(places),
        "group": pc.if_else(pc.equal(rows["attack"], CLEAN), units, None),
        "signature": pa.nulls(len(rows), pa.binary()),
        "parameters": pa.nulls(len(rows), SCHEMA.field("parameters").type),  # They are drawn from the names.
    }
    folder.mkdir(parents=True)
    write_rows(pa.table(columns, schema=SCHEMA), folder / ROWS)
    provenance = _without_paths(report.provenance).model_copy(update={"rows_sha256": rows_digest(folder / ROWS)})
    attacks = {key: _without_images(result, ids) for key, result in report.attacks.items()}
    field = report.field and report.field.model_copy(
        update={"source": public_name(report.field.source), "pictures": None}
    )
    changes = {"attacks": attacks, "field": field, "provenance": provenance, "showcase": None}
    write_report(Report.of(report.model_copy(update={**changes, "portraits": []})), folder)


def _without_images(result: AttackResult, ids: Mapping[str, str]) -> AttackResult:
    sweep = result.sweep
    if sweep:
        breaks = [each.model_copy(update={"image_id": ids[each.image_id]}) for each in sweep.smallest_breaks]
        sweep = sweep.model_copy(update={"smallest_breaks": breaks})
    return result.model_copy(update={"examples": [], "sweep": sweep})


def _without_paths(provenance: Provenance) -> Provenance:
    model = provenance.model.model_copy(update={"name": public_name(provenance.model.name)})
    data = provenance.data.model_copy(
        update={
            "source": public_name(provenance.data.source),
            "unreadable": {},
            "hashed_ids": True,
            "ids_by_content": True,
        }
    )
    return provenance.model_copy(update={"model": model, "data": data, "invocation": Invocation()})
