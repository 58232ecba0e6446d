"""A report from Python, a handful of images, and the images that broke."""

import html
import json
import re

import numpy as np
import pytest
from PIL import Image
from toys import lamp_model, write_color_folders, write_lamp_folders

import tintproof
from tintproof import InputError


@pytest.fixture(scope="module")
def lamps(tmp_path_factory):
    return write_lamp_folders(tmp_path_factory.mktemp("lamps"), 30)


@pytest.fixture(scope="module")
def report(lamps):
    return tintproof.audit(lamp_model(), lamps, attacks=["exposure:stops=-2/1/2", "bgr"])


DARK, KEY = "-2 stops", "exposure:stops=-2/1/2"


def test_the_table_has_a_row_for_each_strength(report):
    assert [(row["attack"], row["strength"]) for row in report.table] == [
        ("clean", None),
        *[(KEY, strength) for strength in (DARK, "+1 stops", "+2 stops")],
        ("bgr", None),
    ]
    assert len({tuple(row) for row in report.table}) == 1
    dark = report.table[1]
    assert (dark["score"], dark["drop"], dark["images"]) == (0.5, 0.5, 60)  # Everything looks dim.
    assert dark["drop_low"] < 0.5 < dark["drop_high"]


def test_metrics_are_flat_numbers_under_names_that_trackers_accept(report):
    assert all(
        re.fullmatch(r"[\w.-]+/[\w.-]+", name) and type(value) is float for name, value in report.metrics.items()
    )
    assert (report.metrics["clean/score"], report.metrics["bgr/drop"], report.metrics["verdict/breaks"]) == (1, 0, 1)


def test_a_report_prints_briefly_and_displays_its_page(model, tmp_path):
    data = write_color_folders(tmp_path / "data")
    model.name = "<b>" * 500
    report = tintproof.audit(model, data, tmp_path / "run", attacks=[f"ccp-variable:bias={bias}" for bias in range(40)])
    assert report.verdict.headline in str(report) == repr(report)
    assert len(repr(report)) < 2500
    page = re.fullmatch(r'<iframe [^<>]*srcdoc="([^"<]*)"></iframe>', report._repr_html_())[1]
    assert html.unescape(page) == (tmp_path / "run/report.html").read_text()
    comparison = tintproof.compare(tmp_path / "run", tmp_path / "run")
    assert repr(comparison).startswith("30 images show no clear difference")
    assert "no clear difference" in comparison._repr_html_()


def test_broken_images_are_listed(report):
    assert report.broken(KEY, DARK) == sorted(f"bright/{number}.png" for number in range(30))
    assert (len(report.broken(KEY)), report.broken("bgr")) == (60, [])
    with pytest.raises(InputError, match=r"has no strength 'dark'. It has '-2 stops'"):
        report.broken(KEY, "dark")


def test_a_regression_set_fails_the_model_that_it_came_from(cli, lamps, tmp_path):
    tintproof.audit(lamp_model(), lamps, tmp_path / "run", attacks="exposure")
    cli("perturb", lamps, tmp_path / "set", "--broken-in", tmp_path / "run", "--attack", "exposure")
    again = tintproof.audit(lamp_model(), tmp_path / "set", attacks="identity")
    assert (again.images, again.clean.accuracy) == (60, 0)
    mildest = [each["parameters"] for each in json.loads((tmp_path / "set/manifest.json").read_text())["images"]]
    assert mildest.count([-1]) + mildest.count([1]) > 15


def test_a_comparison_retests_the_images_that_broke(lamps, tmp_path):
    forgiving = lamp_model()
    forgiving.network.threshold.data /= 2
    for name, model in (("before", lamp_model()), ("after", forgiving)):
        tintproof.audit(model, lamps, tmp_path / name, attacks="exposure:stops=-2")
    retests = tintproof.compare(tmp_path / "before", tmp_path / "after").retests
    assert [(each.example.attacked.prediction, each.after.prediction, each.is_fixed) for each in retests] == [
        ("dim", "bright", True)
    ] * 4


def test_a_handful_of_images_are_shown_without_statistics(cli, tmp_path):
    (tmp_path / "few").mkdir()
    for name, level in (("near", 120), ("black", 0)):
        Image.fromarray(np.full((8, 8, 3), level, np.uint8)).save(tmp_path / f"few/{name}.png")
    report = tintproof.audit(lamp_model(), tmp_path / "few", tmp_path / "run", attacks=["exposure", "bgr"])
    assert report.verdict.headline == "A color shift changes the answer on 1 of 2 images."
    assert report.verdict.details == [
        "black.png: dim (100%) stays.",
        "near.png: bright (60%) becomes dim (91%) at one stop too dark.",
    ]
    assert [step.prediction for step in report.portraits[1].steps] == ["dim", "dim", "bright", "bright", "bright"]
    page = (tmp_path / "run/report.html").read_text()
    assert page.count("<img") == 2 * 5 + 2 + 1
    assert "interval" not in page
    assert tintproof.load_report(tmp_path / "run") == report
