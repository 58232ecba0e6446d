"""The run folder: what it holds, reading it back, and a copy that is safe to hand to someone else."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tintproof.errors import InputError
from tintproof.report.html import report_page
from tintproof.report.result import Report
from tintproof.report.schema import AttackResult, Figures, Invocation, Provenance
from tintproof.runtime.files import PathLike, is_signed, public_name
from tintproof.runtime.output_folders import FolderFormat, finish_interrupted_write
from tintproof.runtime.reading import read_stored
from tintproof.stats.rows import CLEAN, SCHEMA, SCHEMA_VERSION, Rows, read_rows, write_rows
from tintproof.tasks import TASKS

REPORT, ROWS, PAGE, COMPARISON_PAGE = "report.json", "rows.parquet", "report.html", "compare.html"
GATE_SUMMARY = "gate.md"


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
