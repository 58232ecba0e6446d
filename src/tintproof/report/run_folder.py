"""The run folder: what it holds, and reading it back."""

from pathlib import Path

from pydantic import ValidationError

from tintproof.errors import InputError, reason
from tintproof.report.page import report_page
from tintproof.report.record import SCHEMA_VERSION, Report
from tintproof.runtime.files import FolderFormat, PathLike
from tintproof.runtime.reading import read_json
from tintproof.runtime.versions import require_known_format

REPORT, ROWS, PAGE, COMPARISON_PAGE = "report.json", "rows.parquet", "report.html", "compare.html"
GATE_SUMMARY = "gate.md"
RUN_FOLDER = FolderFormat("run", REPORT, (ROWS, PAGE, COMPARISON_PAGE, GATE_SUMMARY))


def write_report(report: Report, folder: Path) -> None:
    (folder / PAGE).write_text(report_page(report), "utf-8")
    (folder / REPORT).write_text(report.model_dump_json(indent=1), "utf-8")


def run_folder(run: PathLike) -> Path:
    """Accept a run's report.json in place of its folder."""
    return Path(run).parent if Path(run).name == REPORT else Path(run)


def load_report(run: PathLike) -> Report:
    """Read the report of a finished run."""
    path = run_folder(run) / REPORT
    if not path.is_file():
        raise InputError(f"{run} is not a finished run: it has no {REPORT}. Give a folder that audit wrote.")
    stored = read_json(path)
    require_known_format(path, stored.get("schema_version"), SCHEMA_VERSION)
    try:
        return Report.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{path} is damaged ({reason(error)}). Restore it, or audit again.") from error
