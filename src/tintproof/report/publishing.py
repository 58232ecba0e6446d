"""A copy of a run that is safe to hand to someone else: its figures, without pictures, file names or paths."""

import hashlib
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tintproof.report.record import AttackResult, Figures, Invocation, Provenance
from tintproof.report.result import Report
from tintproof.report.rows import CLEAN, SCHEMA, read_rows, write_rows
from tintproof.report.run_folder import ROWS, load_report, open_rows, rows_digest, write_report
from tintproof.runtime.files import public_name


def hashed_id(image_id: str) -> str:
    """File names may name patients or customers. Their hashes still pair two runs."""
    return hashlib.blake2b(image_id.encode(), digest_size=10).hexdigest()


def publish_run(run: Path, folder: Path) -> None:
    report = load_report(run)
    reader, rows = open_rows(run, report), read_rows([run / ROWS])
    places = pc.index_in(rows["image_id"], reader.clean["image_id"])
    units = pa.array(reader.units.astype(str)).take(places)
    columns = dict(zip(rows.column_names, rows.columns, strict=True)) | {
        "image_id": pa.array(list(map(hashed_id, reader.image_ids))).take(places),
        "group": pc.if_else(pc.equal(rows["attack"], CLEAN), units, None),
        "signature": pa.nulls(len(rows), pa.binary()),
    }
    folder.mkdir(parents=True)
    write_rows(pa.table(columns, schema=SCHEMA), folder / ROWS)
    provenance = _without_paths(report.provenance).model_copy(update={"rows_sha256": rows_digest(folder / ROWS)})
    attacks = {key: _without_images(result) for key, result in report.attacks.items()}
    field = report.field and report.field.model_copy(
        update={"source": public_name(report.field.source), "pictures": None}
    )
    figures = Figures(**dict(report) | {"attacks": attacks, "field": field, "portraits": [], "provenance": provenance})
    write_report(Report.of(figures), folder)


def _without_images(result: AttackResult) -> AttackResult:
    sweep = result.sweep
    if sweep:
        breaks = [each.model_copy(update={"image_id": hashed_id(each.image_id)}) for each in sweep.smallest_breaks]
        sweep = sweep.model_copy(update={"smallest_breaks": breaks})
    return result.model_copy(update={"examples": [], "sweep": sweep})


def _without_paths(provenance: Provenance) -> Provenance:
    model = provenance.model.model_copy(update={"name": public_name(provenance.model.name)})
    data = provenance.data.model_copy(
        update={"source": public_name(provenance.data.source), "unreadable": {}, "hashed_ids": True}
    )
    return provenance.model_copy(update={"model": model, "data": data, "invocation": Invocation()})
