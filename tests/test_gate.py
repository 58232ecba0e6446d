import subprocess
import sys

import pytest
from test_compare import BlindToBlue
from toys import COLORS, PLAIN, color_model, lamp_model, write_color_folders, write_lamp_folders

import tintproof
from tintproof import InputError, audit, gate, load_model
from tintproof.options import read_percentage
from tintproof.report.gate import markdown


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_color_folders(tmp_path_factory.mktemp("data"), 100)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """Identity loses nothing, bgr two thirds, and the hue sweep everything at its last level."""
    folder = tmp_path_factory.mktemp("run")
    audit(color_model(), data, folder, attacks=["identity", "bgr", "hue:degrees=1/120"])
    return folder


@pytest.mark.parametrize(
    ("limits", "outcome"),
    [
        ({"max_drop": 0.05}, "failed"),
        ({"max_drop": {"identity": 0.05}}, "passed"),
        ({"max_drop": "bgr=68%"}, "undecided"),
        ({"max_drop": ["5%", "bgr=80%", "hue=100%"]}, "passed"),
        ({"max_drop": ["plausible=100%", "hue:degrees=1/120=90%"]}, "failed"),
        ({"min_accuracy": {"clean": 0.98, "bgr": 0.2}}, "passed"),
        ({"min_accuracy": "bgr=50"}, "failed"),
        ({"max_flip_rate": "identity=1%"}, "undecided"),
    ],
)
def test_decides_from_the_interval(run, limits, outcome):
    decision = gate(run, **limits)
    assert (decision.outcome, bool(decision)) == (outcome, outcome == "passed")


def test_a_sweep_is_held_to_its_worst_level(run):
    (check,) = gate(run, max_drop="hue=5%").checks
    assert (check.subject, check.value) == ("hue:degrees=1/120 at +120°", 1)


@pytest.mark.parametrize(("attack", "limit"), [("exposure:stops=-1", "3%"), ("bgr", "74%")])
def test_the_number_of_images_that_it_asks_for_is_about_right(model, data, attack, limit):
    (check,) = gate(audit(model, data, attacks=attack, limit=45), max_drop=limit).checks
    assert check.outcome == "undecided"
    assert gate(audit(model, data, attacks=attack), max_drop=limit)
    assert 100 <= check.images_needed <= 1000


def test_a_baseline(run, data, tmp_path):
    assert gate(run, baseline=run)
    worse = load_model(BlindToBlue(), preprocessing=PLAIN, classes=COLORS)
    audit(worse, data, tmp_path / "worse", attacks=["identity", "bgr", "hue:degrees=1/120"])
    outcomes = {check.subject: check.outcome for check in gate(tmp_path / "worse", baseline=run).checks}
    assert (outcomes["clean"], outcomes["bgr"]) == ("failed", "passed")
    assert gate(tmp_path / "worse", baseline=run, max_regression="45%")

    audit(worse, data, tmp_path / "fewer", attacks="bgr")
    with pytest.raises(InputError, match="The baseline has identity"):
        gate(tmp_path / "fewer", baseline=run)


def test_shares_as_people_type_them():
    assert [read_percentage("", text, ceiling=True) for text in ("5%", " 5 ", 0.05, "0.5%")] == [
        0.05,
        0.05,
        0.05,
        0.005,
    ]
    for text, message in (("1", "1% or 100%"), ("0.5", "ambiguous"), ("five", "such as 5%"), ("-1", "such as")):
        with pytest.raises(InputError, match=message):
            read_percentage("--max-drop", text, ceiling=True)


def test_names_stay_text_in_markdown(model, colors):
    model.name = "[a](b) <img> | *c*"
    summary = markdown(gate(audit(model, colors, attacks="bgr"), max_drop=0.05))
    assert summary.startswith(r"### tintproof: \[a\](b) \<img\> \| \*c\*")


def test_a_summary_holds_no_paths(model, colors):
    model.name = "/home/someone/nets.py:build (last.pt)"
    assert markdown(gate(audit(model, colors, attacks="bgr"), max_drop=0.05)).startswith(
        "### tintproof: nets.py:build ("
    )


def test_the_gate_runs_without_torch(run):
    script = f"import sys, tintproof; tintproof.gate({str(run)!r}, max_drop=0.05); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_a_default_audit_serves_as_a_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr("tintproof.auditing.spec._PIXELS_IN_A_FIRST_SAMPLE", 10 * 8 * 8)
    data = write_lamp_folders(tmp_path / "data", 200)
    tintproof.audit(lamp_model(), data, tmp_path / "main", suite="camera")
    assert tintproof.gate(tmp_path / "main", baseline=tmp_path / "main").outcome == "passed"

    worse = lamp_model()
    worse.network.threshold.data += 1
    tintproof.audit(worse, data, tmp_path / "worse", suite="camera")
    assert tintproof.gate(tmp_path / "worse", baseline=tmp_path / "main").outcome == "failed"
