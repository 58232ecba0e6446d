import errno
import json

import numpy as np
import pytest
from toys import COLORS, PLAIN, ChannelMeans, lamp_model, read_rows, write_color_folders, write_lamp_folders

from tintproof import InputError, Progress, audit, compare, load_data, load_model, load_report
from tintproof.auditing import runner

ATTACKS = ["ccp-fixed", "hue:images=12", "mix-search:eps=0.3,images=7", "universal-mix:images=9"]


class Counting(Progress):
    def __init__(self, stop_at=None):
        self.stop_at, self.steps, self.began_at = stop_at, 0, None

    def start(self, stage, total, done=0):
        self.began_at, self.total = done, total

    def advance(self, steps=1):
        self.steps += steps
        if self.stop_at and self.steps > self.stop_at:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def save_after_every_unit(monkeypatch):
    monkeypatch.setattr(runner, "SECONDS_BETWEEN_SAVES", 0)


def figures(run):
    provenance, verdict = {"created", "seconds", "invocation", "rows_sha256"}, {"command", "next_step", "transform"}
    return load_report(run).model_dump(exclude={"provenance": provenance, "verdict": verdict}), read_rows(run)


def interrupt(*arguments, after=600, **options):
    with pytest.raises(KeyboardInterrupt):
        audit(*arguments, progress=Counting(after), **{"attacks": ATTACKS, "batch_size": 1} | options)


def test_an_interrupted_audit_resumes_to_the_same_report(model, colors, tmp_path):
    audit(model, colors, tmp_path / "whole", attacks=ATTACKS, batch_size=1)
    interrupt(model, colors, run := tmp_path / "run")
    interrupt(model, colors, run, resume=True)
    with pytest.raises(InputError, match="not a finished run"):
        load_report(run)
    audit(model, colors, run, attacks=ATTACKS, resume=True, progress=(progress := Counting()))
    assert figures(run) == figures(tmp_path / "whole")
    assert 0 < progress.began_at == progress.total - progress.steps
    assert sorted(path.name for path in run.iterdir()) == ["report.html", "report.json", "rows.parquet"]


def test_an_audit_that_stops_early_resumes_to_the_same_decisions(tmp_path):
    data = write_lamp_folders(tmp_path / "data", 350)
    audit(lamp_model(), data, tmp_path / "whole", suite="camera", batch_size=16)
    for resume, after in ((False, 7000), (True, 1200)):
        interrupt(
            lamp_model(),
            data,
            tmp_path / "run",
            after=after,
            attacks=None,
            suite="camera",
            batch_size=16,
            resume=resume,
        )
    audit(lamp_model(), data, tmp_path / "run", suite="camera", resume=True)
    assert figures(tmp_path / "run") == figures(tmp_path / "whole")


def test_a_full_disk_loses_only_the_last_save(model, colors, tmp_path, monkeypatch):
    def filling(rows, path, write=runner.write_rows):
        if "rows-3" in path.name:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(rows, path)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "write_rows", filling)
        with pytest.raises(OSError, match="No space"):
            audit(model, colors, tmp_path / "run", attacks=ATTACKS, batch_size=1)
    assert json.loads((tmp_path / "run/.progress/state.json").read_text())["parts"] == 3
    for name in ("run", "whole"):
        audit(model, colors, tmp_path / name, attacks=ATTACKS, batch_size=1, resume=True)
    assert figures(tmp_path / "run") == figures(tmp_path / "whole")


def test_other_inputs_are_refused_and_nothing_is_lost(model, colors, tmp_path):
    interrupt(model, colors, run := tmp_path / "run")
    other_model = load_model(ChannelMeans(), preprocessing=PLAIN | {"std": 2}, classes=COLORS)
    same = {"model": model, "data": colors, "attacks": ATTACKS, "resume": True}
    for change, message in (
        ({"model": other_model}, "model was"),
        ({"data": write_color_folders(tmp_path / "other", first_seed=50)}, "data was"),
        ({"seed": 1}, "seed was 0, now 1"),
        ({"attacks": [*ATTACKS, "bgr"]}, "attacks was"),
        ({"resume": False}, "Pass --resume"),
    ):
        with pytest.raises(InputError, match=message):
            audit(out=run, **same | change)
    assert (run / ".progress/state.json").exists()
    assert audit(model, colors, run, attacks="bgr", overwrite=True).attacks.keys() == {"bgr"}


def test_an_earlier_run_stays_whole_until_its_replacement_is_done(model, colors, tmp_path):
    audit(model, colors, run := tmp_path / "run", attacks="bgr")
    interrupt(model, colors, run, overwrite=True)
    assert list(load_report(run).attacks) == ["bgr"]
    assert list(audit(model, colors, run, attacks=ATTACKS, resume=True).attacks) == ATTACKS


@pytest.fixture
def many():
    pixels = np.random.default_rng(0).integers(256, size=(3000, 1, 1, 3), dtype=np.uint8)
    return load_data((pixels, pixels.argmax(3).ravel()), classes=COLORS)


def test_a_precision_target_stops_at_the_first_round_count_that_meets_it(model, many, tmp_path):
    """Two thirds flip under bgr, and 1.96 * sqrt(2/9 / n) falls below 0.04 between 500 and 600 images."""
    report = audit(model, many, tmp_path / "a", attacks="bgr", precision_target="4%")
    low, high = report.attacks["bgr"].drop_ci95
    assert (report.images, report.attacks["bgr"].images, high - low <= 0.08) == (600, 600, True)
    limited = audit(model, many, attacks="bgr", limit=600)
    assert (limited.attacks, limited.provenance.data) == (report.attacks, report.provenance.data)

    interrupt(model, many, tmp_path / "b", after=700, attacks="bgr", precision_target="4%", batch_size=12)
    assert (
        audit(model, many, tmp_path / "b", attacks="bgr", precision_target="4%", resume=True).attacks == report.attacks
    )
    assert compare(tmp_path / "a", tmp_path / "b").attacks["bgr"].change == 0
