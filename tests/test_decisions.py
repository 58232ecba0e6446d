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
    clean = CleanResult(images=1000, score=0.9, accuracy=0.9, ci95=(0.88, 0.92), per_class=[])
    changes = {"attacks": {each.name: each for each in attacks}, "findings": list(findings), "clean": clean}
    settings = STORED.provenance.settings.model_copy(update={"line": {"": 0.02}})
    provenance = STORED.provenance.model_copy(update={"data": data, "settings": settings})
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


def test_a_check_counts_the_most_images_among_the_strengths_that_are_open():
    audited = report(sweep({-2: (0.012, 0, 0.015, 800), -1: (*UNCLEAR, 400), 1: (*UNCLEAR, 200)}))
    assert [gate(audited, max_drop=limit).checks[0].images for limit in ("2%", "5%")] == [400, 800]


def test_a_floor_is_held_against_the_lowest_end():
    audited = report(sweep({-1: BAD, 1: (0.05, -0.1, 0.2)}))
    checks = [gate(audited, min_accuracy=limit).checks[0] for limit in ("69%", "75%", "85%")]
    assert [check.outcome for check in checks] == ["passed", "undecided", "failed"]
    assert checks[0].measure == "accuracy"


def test_the_range_ends_before_the_first_strength_that_costs_too_much():
    verdict = report(sweep({-2: GOOD, -1: BAD, 1: GOOD, 2: GOOD})).verdict
    assert verdict.headline == "Breaks at one stop too dark: accuracy falls from 90.0% to 80.0%."
    assert verdict.details == [
        "It holds from 0 to +2 stops.",
        "Worst case: it loses 10.0 points (6.0 to 14.0) at one stop too dark. The limit is 2 points.",
    ]
    assert report(sweep({-2: BAD, -1: UNCLEAR, 1: GOOD})).verdict.details[0] == "It seems to hold within one stop."


def test_a_model_that_holds_is_told_its_worst_loss_and_the_bound_on_all():
    verdict = report(sweep({-1: (0.008, 0, 0.012), 1: (0, -0.01, 0.019, 200)})).verdict
    worst = "it loses 0.8 points (0.0 to 1.2) at one stop too dark. No condition can cost more than 1.9."
    assert (verdict.outcome, worst in verdict.details[0]) == ("holds", True)


@pytest.mark.parametrize(("times", "ending"), [(2, "to 80.0%."), (3, "; cat becomes dog.")])
def test_a_confusion_is_named_from_three_times_on(times, ending):
    confusion = Confusion(before="cat", after="dog", times=times)
    assert report(sweep({1: BAD}, confusion=confusion)).verdict.headline.endswith(ending)


def test_the_largest_proved_loss_leads():
    unproved = sweep({15: (0.5, 0.01, 0.9, 10)}, "hue", "degrees")
    verdict = report(sweep({1: BAD}), sweep({2: WORSE}, "gamma", "power", 1), unproved).verdict
    assert verdict.headline.startswith("Breaks with a darker tone curve (gamma 2)")


def with_a_class(*figures, unseen=0):
    result = sweep({1: GOOD, 2: GOOD})
    weak = WeakClass(name="lime", strength="+2", unseen=unseen, **scores(*figures))
    result.sweep.levels[1] = result.sweep.levels[1].model_copy(update={"weak_classes": [weak]})
    return report(result)


def test_one_class_that_collapses_breaks_it_where_it_does():
    audited = with_a_class(0.75, 0.5, 0.9, 12)
    assert audited.verdict.headline == "Breaks for the class lime at 2 stops too bright: it loses 75% of 12 images."
    assert audited.verdict.working_range == {"stops": (0, 1)}
    outcomes = [gate(audited, max_drop=limit).outcome for limit in ("12%", "13%", "19%", "23%")]
    assert outcomes == ["failed", "undecided", "passed", "passed"]
    assert [gate(audited, max_drop=limit).uncleared_classes for limit in ("19%", "23%")] == [["lime"], []]


@pytest.mark.parametrize(
    ("figures", "unseen", "outcome"),
    [
        ((0.25, 0, 0.6, 12), 0, "undecided"),
        ((0.2, 0, 0.6, 15), 0, "holds"),
        ((0.5, 0, 0.9, 4), 0, "holds"),
        ((0, -0.3, 0.3, 12), 1, "undecided"),
    ],
)
def test_a_class_is_excused_only_with_all_of_its_images_in_and_no_sign_of_collapse(figures, unseen, outcome):
    assert with_a_class(*figures, unseen=unseen).verdict.outcome == outcome


def test_more_images_are_advised_only_if_the_open_strength_left_some_unused():
    strengths = {-1: UNCLEAR, 1: (*GOOD, 200)}
    assert report(sweep(strengths), available=5000).verdict.advice.startswith("The data has 5,000 images")
    verdict = report(sweep(strengths)).verdict
    # It reaches 3 points up, and has 1 to spare: nine times the images, and a tenth more.
    assert verdict.advice.startswith("About 9,900 images")
    assert verdict.command is None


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
