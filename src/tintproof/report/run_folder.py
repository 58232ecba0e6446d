"""The run folder: what it holds, and reading it back."""

import hashlib
from pathlib import Path

from tintproof.errors import InputError
from tintproof.report.page import report_page
from tintproof.report.record import SCHEMA_VERSION, Figures
from tintproof.report.result import Report
from tintproof.report.rows import RowReader
from tintproof.runtime.files import PathLike, is_signed
from tintproof.runtime.output_folders import FolderFormat, finish_interrupted_write
from tintproof.runtime.reading import read_stored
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


def open_rows(run: PathLike, report: Report) -> RowReader:
    """The rows that this report was scored from, and no others."""
    path = run_folder(run) / ROWS
    rows = RowReader([path], TASKS[report.task])
    digest = report.provenance.rows_sha256
    if not (rows_digest(path) == digest if digest else _give_the_figures(rows, report)):
        raise InputError(f"{path} is from another run than the {REPORT} beside it. Restore it, or audit again.")
    return rows


def require_own_rows(run: PathLike, report: Report) -> None:
    """A report is enough on its own, but rows from another run beside it mean that the folder was mixed up."""
    if (run_folder(run) / ROWS).exists():
        open_rows(run, report)


def _give_the_figures(rows: RowReader, report: Report) -> bool:
    """For reports that are older than the digest."""
    clean = rows.outcomes()
    if clean.image_count != report.images or (report.labeled and clean.right.mean() != report.clean.accuracy):
        return False
    for key, result in report.attacks.items():
        outcomes = rows.outcomes(key)
        if [trial.flipped.mean() for _, trial in outcomes.split_by(outcomes.trials)] != result.trial_flip_rates:
            return False
    return True
