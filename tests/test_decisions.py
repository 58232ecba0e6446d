"""The verdict and the gate on figures that are written by hand, so that each rule has a case on either side."""

from pathlib import Path

import pytest

from tintproof import Report, gate, load_report
from tintproof.report.schema import CleanResult, Confusion
from tintproof.stats.figures import Finding, LevelScores, SweepResult, WeakClass

STORED = load_report(Path(__file__).parent / "stored/v1/run")
GOOD, UNCLEAR, BAD, WORSE = (0, -0.01, 0.01), (0.01, -0.01, 0.04), (0.1, 0.06, 0.14), (0.4, 0.3, 0.5)


def scores(drop, low, high, images=1000):
    """For a model that is right on 90% of the clean images."""
    levels = {"score": 0.9 - drop, "accuracy": 0.9 - drop, "ci95": (0.9 - high, 0.9 - low)}
    return {
        "images": images,
        "drop": drop,
        "drop_ci95": (low, high),
        "flip_rate": 0,
        "flip_rate_ci95": (0, 0),
        **levels,
    }


def sweep(strengths, name="exposure", setting="stops", neutral=0, **changes):
    levels = [LevelScores(label=f"{at:+g}", position={setting: at}, **scores(*each)) for at, each in strengths.items()]
    worst = max(range(len(levels)), key=lambda at: levels[at].drop)
    own = {"sweep": SweepResult(levels=levels, worst=worst, neutral={setting: neutral}, smallest_breaks=[])}
    own |= {"name": name, "scope": "camera", "weakest_class": None, "confusion": None, "settings": {"images": 1000}}
    return STORED.attacks["hue"].model_copy(update=scores(*[*strengths.values()][worst]) | own | changes)


def report(*attacks, available=1000, findings=()):
    data = STORED.provenance.data.model_copy(update={"available": available})
    clean = CleanResult(images=1000, accuracy=0.9, ci95=(0.88, 0.92), per_class=[])
    changes = {"attacks": {each.name: each for each in attacks}, "findings": list(findings), "clean": clean}
    provenance = STORED.provenance.model_copy(update={"data": data})
    return Report.of(STORED.model_copy(update=changes | {"images": 1000, "provenance": provenance}))


@pytest.mark.parametrize(
    ("interval", "outcome"),
    [
        ((0.01, 0, 0.02), "holds"),
        ((0.01, 0, 0.021), "undecided"),
        ((0.03, 0.02, 0.04), "undecided"),
        ((0.03, 0.021, 0.04), "breaks"),
    ],
)
def test_the_whole_interval_must_be_on_one_side_of_two_points(interval, outcome):
    audited = report(sweep({-1: interval, 1: GOOD}))
    assert audited.verdict.outcome == outcome
    assert gate(audited, max_drop="2%").outcome == {"holds": "passed", "breaks": "failed"}.get(outcome, outcome)


def test_a_strength_that_is_not_the_worst_can_keep_it_open():
    audited = report(sweep({-1: (0.01, 0, 0.015), 1: (0, -0.03, 0.03, 200)}))
    (check,) = gate(audited, max_drop="2%").checks
    assert (audited.verdict.outcome, check.outcome) == ("undecided", "undecided")
    assert (check.ci95, check.images) == ((0, 0.03), 200)


def test_a_check_counts_the_fewest_images_among_the_strengths_that_are_open():
    audited = report(sweep({-2: (*UNCLEAR, 800), -1: (*UNCLEAR, 400), 1: (*GOOD, 200)}))
    assert [gate(audited, max_drop=limit).checks[0].images for limit in ("2%", "5%")] == [400, 800]


def test_a_floor_is_held_against_the_lowest_end():
    audited = report(sweep({-1: BAD, 1: (0.05, -0.1, 0.2)}))
    checks = [gate(audited, min_accuracy=limit).checks[0] for limit in ("69%", "75%", "85%")]
    assert [check.outcome for check in checks] == ["passed", "undecided", "failed"]
    assert checks[0].measure == "accuracy"


def test_the_range_ends_before_the_first_strength_that_costs_too_much():
    verdict = report(sweep({-2: GOOD, -1: BAD, 1: GOOD, 2: GOOD})).verdict
    assert verdict.headline == "Holds from 0 to +2 stops. Breaks at one stop too dark: accuracy falls from 90% to 80%."
    assert report(sweep({-2: BAD, -1: UNCLEAR, 1: GOOD})).verdict.headline.startswith("Seems to hold within one stop.")


@pytest.mark.parametrize(("times", "ending"), [(2, "to 80%."), (3, "; cat becomes dog.")])
def test_a_confusion_is_named_from_three_times_on(times, ending):
    confusion = Confusion(before="cat", after="dog", times=times)
    assert report(sweep({1: BAD}, confusion=confusion)).verdict.headline.endswith(ending)


def test_exposure_leads_unless_something_else_is_twice_as_bad():
    fine = sweep({5: GOOD}, "hue", "degrees")
    for gamma, first, second in (((0.15, 0.11, 0.2), "too bright", "gamma 2"), (WORSE, "gamma 2", "too bright")):
        verdict = report(sweep({1: BAD}), sweep({2: gamma}, "gamma", "power", 1), fine).verdict
        (also,) = (line for line in verdict.details if line.startswith("It also breaks"))
        assert (first in verdict.headline, second in also, "hue" in also) == (True, True, False)


def test_one_class_that_collapses_breaks_it_where_it_does():
    weak = WeakClass(name="lime", strength="+2", **scores(0.8, 0.5, 0.9, 12))
    audited = report(sweep({1: GOOD, 2: GOOD}, weakest_class=weak))
    assert "Breaks for the class lime (12 images) at 2 stops too bright" in audited.verdict.headline
    assert [gate(audited, max_drop=limit).outcome for limit in ("2%", "6%", "9%")] == ["failed", "undecided", "passed"]


def test_more_images_are_advised_only_if_the_open_strength_left_some_unused():
    strengths = {-1: UNCLEAR, 1: (*GOOD, 200)}
    assert report(sweep(strengths), available=5000).verdict.advice.startswith("The data has 5,000 images")
    verdict = report(sweep(strengths)).verdict
    # It reaches 3 points up, and has 1 to spare: nine times the images, and a tenth more.
    assert verdict.advice.startswith("About 9,900 images")
    assert "camera=4%" in verdict.command


def test_a_serious_finding_outranks_a_break_and_the_field():
    finding = Finding(code="near-chance", serious=True, message="Wrong weights.", remedy="Mend them.")
    field = sweep({1: BAD}, "field", scope="field", sweep=None)
    assert report(field, sweep({1: BAD}), findings=[finding]).verdict.outcome == "invalid"


@pytest.mark.parametrize(
    ("field", "camera", "outcome"),
    [
        (GOOD, GOOD, "holds"),
        (GOOD, UNCLEAR, "undecided"),
        (GOOD, BAD, "breaks"),
        (UNCLEAR, GOOD, "undecided"),
        (UNCLEAR, BAD, "breaks"),
        (BAD, GOOD, "breaks"),
    ],
)
def test_the_outcome_is_the_worse_of_the_fields_and_the_cameras(field, camera, outcome):
    verdict = report(sweep({1: field}, "field", scope="field", sweep=None), sweep({1: camera})).verdict
    assert (verdict.outcome, verdict.headline[:23]) == (outcome, "Under the field's shift")
