"""A pass means proof. Each model here is broken in a way that an average, a rank or a small sample would hide."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms.v2.functional import pil_to_tensor
from toys import read_rows, write_color_folders

from tintproof import InputError, audit, gate, load_data, load_model
from tintproof.duplicates import signatures_of

PRE = {"size": 16, "mean": 0, "std": 1}
LAMPS = "white-balance:tint=0"


def pictures(numbers, seed=0):
    """Noise. The first row spells a number in black and white, which no camera changes. The second is a gray card."""
    pixels = np.random.default_rng(seed).integers(30, 226, (len(numbers), 16, 16, 3), dtype=np.uint8)
    pixels[:, 0] = 255 * ((np.asarray(numbers)[:, None] >> np.arange(16)) & 1)[..., None]
    pixels[:, 1] = 128
    return pixels


def number(images):
    return ((images[:, :, 0].sum(1) > 0.3) * 2 ** torch.arange(16)).sum(1)


def is_warm(images):
    return images[:, 0, 1].mean(1) > 2 * images[:, 2, 1].mean(1)


def outcomes(report, **limits):
    limits = limits or {"max_drop" if report.labeled else "max_flip_rate": "5%"}
    return report.verdict.outcome, gate(report, **limits).outcome


def classifier(count, fails=is_warm):
    """The number's low byte is the class. A number above that is an image that fails."""

    def network(images):
        numbers = number(images)
        return 8.0 * F.one_hot(((numbers & 255) + ((numbers > 255) & fails(images))) % count, count)

    return load_model(network, preprocessing=PRE, classes=[f"c{label}" for label in range(count)])


def with_a_rare_class(total, rare, lost, others_lost=0):
    labels = np.random.default_rng(0).integers(4, size=total)
    labels[:rare] = 4
    is_lost = (np.arange(total) < lost) | (np.arange(total) >= total - others_lost)
    return load_data((pictures(labels + 256 * is_lost), labels), classes=[f"c{label}" for label in range(5)])


@pytest.mark.parametrize(
    ("total", "rare", "lost", "others_lost", "expected"),
    [
        (6000, 60, 45, 0, ("breaks", "failed")),
        (6000, 60, 30, 60, ("breaks", "failed")),
        (2000, 14, 10, 40, ("undecided", "undecided")),
        (2000, 8, 4, 0, ("undecided", "undecided")),
        (2000, 3, 3, 0, ("undecided", "undecided")),
    ],
)
def test_a_rare_class_is_tried_and_no_larger_one_hides_it(total, rare, lost, others_lost, expected):
    data = with_a_rare_class(total, rare, lost, others_lost)
    report = audit(classifier(5), data, suite="camera", conditions="kelvin=3000..6500", batch_size=512)
    assert outcomes(report) == expected
    assert "the class c4 under warm bulbs (3000 K" in report.verdict.headline
    assert report.verdict.working_range["kelvin"] == (4000, 6500)


def test_a_rare_class_gets_extra_images_that_no_other_figure_counts(tmp_path):
    report = audit(classifier(5), with_a_rare_class(4000, 40, 0), tmp_path, suite="camera", conditions="stops=-1..0")
    rows = [row for row in read_rows(tmp_path) if row["attack"] == "exposure"]
    assert (outcomes(report), report.attacks["exposure"].images) == (("holds", "passed"), 160)
    assert (sum(not row["extra"] for row in rows), sum(row["label"] == 4 for row in rows)) == (160, 32)


def test_a_class_that_the_data_has_too_few_of_is_named_and_one_that_a_sample_skipped_is_open():
    report = audit(classifier(5), with_a_rare_class(1000, 8, 1), suite="camera", conditions="kelvin=3000..6500")
    assert outcomes(report) == ("holds", "passed")
    assert report.verdict.details[-1] == "Classes with too few images to be cleared on their own: c4."
    sampled = audit(classifier(5), with_a_rare_class(4000, 20, 0), attacks="exposure:stops=-1,images=400")
    assert outcomes(sampled) == ("undecided", "undecided")
    assert "images=4000" in sampled.verdict.command


def test_a_loss_that_measures_beyond_the_limit_is_said_to_seem_so():
    verdict = audit(classifier(5), with_a_rare_class(200, 0, 0, others_lost=13), attacks=LAMPS).verdict
    assert verdict.headline.startswith("Undecided: it seems to break under warm bulbs")


def test_warm_and_dark_together_break_what_neither_does_alone():
    model = classifier(2, lambda images: is_warm(images) & (images[:, :, 1].mean((1, 2)) < 85 / 255))
    labels = np.arange(400) % 2
    data = load_data((pictures(labels + 256), labels), classes=["c0", "c1"])
    report = audit(model, data, suite="camera")
    assert report.verdict.headline.startswith("Breaks under warm bulbs (3000 K, green tint), 2 stops too dark")
    assert [report.attacks[key].drop for key in ("white-balance", "exposure")] == [0, 0]
    assert (report.verdict.working_range["kelvin"], report.verdict.working_range["stops"]) == ((4000, 10000), (-1, 2))
    assert "one at a time" in audit(model, data, attacks=["white-balance", "exposure"]).verdict.headline


def test_a_condition_that_screening_drops_must_still_be_cleared():
    """The margins say nothing, and one image in eight fails under a single lamp."""
    labels = np.arange(600) % 2
    data = load_data((pictures(labels + 256 * (np.arange(600) % 8 == 0)), labels), classes=["c0", "c1"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tintproof.auditing.spec._PIXELS_IN_A_FIRST_SAMPLE", 0)
        reports = [
            audit(classifier(2), data, suite="camera", conditions="kelvin=3000..10000", seed=seed) for seed in range(3)
        ]
    assert [report.verdict.outcome for report in reports] == ["breaks"] * 3


NUMBERS = np.random.default_rng(0).integers(1, 16, 1000)
NUMBERS[:25] += 16  # A rare fifth tag.


def tagger(fading):
    def network(images):
        return ((number(images)[:, None] >> torch.arange(5)) & 1) * 8.0 - 4 + is_warm(images)[:, None] * fading

    return load_model(network, preprocessing=PRE, classes=list("abcde"), task="multi-label")


def tags(labeled=True):
    return load_data(
        (pictures(NUMBERS), (NUMBERS[:, None] >> np.arange(5)) & 1), classes=list("abcde"), labeled=labeled
    )


@pytest.mark.parametrize(
    ("fading", "labeled", "words"),
    [
        ([-10] * 5, True, "F1 falls by 100.0 points"),
        ([10] * 5, True, "F1 falls by"),
        ([0, 0, 0, 0, -10], True, "the class e"),
        ([0, 0, 0, 0, -10], False, "the class e"),
    ],
)
def test_tags_that_cross_their_threshold_count_though_their_ranks_stay(fading, labeled, words):
    report = audit(tagger(torch.tensor(fading)), tags(labeled), attacks=LAMPS)
    assert outcomes(report) == ("breaks", "failed")
    assert words in report.verdict.headline
    assert not report.attacks[LAMPS].drop


def test_objects_that_fall_under_the_threshold_count_though_their_ranks_stay():
    def network(images):
        rows = torch.tensor([4.0, 4, 12, 12, 0.9, 0]).repeat(len(images), 1)
        rows[:, 4], rows[:, 5] = torch.where(is_warm(images) & (number(images) < 8), 0.4, 0.9), number(images) & 1
        return rows[:, None]

    numbers = np.arange(200) % 16
    data = load_data(pictures(numbers)).with_boxes([[[0.25, 0.25, 0.75, 0.75, 1, each & 1]] for each in numbers], "ab")
    report = audit(load_model(network, preprocessing=PRE, classes=["a", "b"], task="detection"), data, attacks=LAMPS)
    found = (numbers >= 8).sum()
    assert report.attacks[LAMPS].f1_drop.value == pytest.approx(1 - 2 * found / (found + 200))
    assert (outcomes(report), report.attacks[LAMPS].drop) == (("breaks", "failed"), pytest.approx(0))


def always(*values):
    return lambda images: torch.tensor(values).expand(len(images), *torch.tensor(values).shape)


@pytest.mark.parametrize(
    ("task", "network", "outcome"),
    [
        ("detection", always([0.0] * 6), "undecided"),
        ("detection", always([2.0, 2, 10, 10, 0.45, 0]), "undecided"),
        ("detection", always([2.0, 2, 10, 10, 0.9, 0]), "undecided"),
        ("detection", always([torch.nan] * 6), "invalid"),
        ("detection", always([torch.inf, 2, 10, 10, 0.9, 0]), "invalid"),
        ("multi-label", always(-5.0, -5.0), "undecided"),
        ("multi-label", always(5.0, -5.0), "undecided"),
        ("embedding", always(*[1.0] * 32), "undecided"),
        ("embedding", always(*[0.0] * 32), "undecided"),
    ],
)
def test_a_model_that_ignores_its_images_does_not_pass_for_never_changing(task, network, outcome):
    model = load_model(network, preprocessing=PRE, classes=None if task == "embedding" else ["a", "b"], task=task)
    report = audit(model, pictures(np.arange(100)), attacks=LAMPS)
    assert (report.verdict.outcome, bool(gate(report, max_flip_rate="5%"))) == (outcome, False)


IDENTITIES = np.arange(300) % 5
OWN = torch.randn(2**16, 32, generator=torch.Generator().manual_seed(0))


def embedder():
    """Under a warm lamp it keeps what is particular to a scene, and forgets its class."""

    def network(images):
        scenes = number(images)
        return OWN[scenes] + 6 * F.one_hot(scenes % 5, 32) * ~is_warm(images)[:, None]

    return load_model(network, preprocessing=PRE, task="embedding")


@pytest.mark.parametrize("twins", ["copies", "resaved", "group"])
def test_an_embedding_may_not_find_its_own_copy_or_group(twins):
    first = pictures(np.arange(300))
    second = {"copies": first, "resaved": first ^ (first % 255 > 0), "group": pictures(np.arange(300), seed=1)}[twins]
    data = load_data((np.concatenate([first, second]), np.tile(IDENTITIES, 2)))
    data = data.with_groups([f"scene {scene}" for scene in range(300)] * 2) if twins == "group" else data
    once, twice = (audit(embedder(), each, attacks=LAMPS) for each in ((first, IDENTITIES), data))
    assert (twice.clean.score, twice.attacks[LAMPS].score) == pytest.approx(
        (once.clean.score, once.attacks[LAMPS].score), abs=0.02
    )
    assert outcomes(twice) == ("breaks", "failed")


def test_a_query_without_a_match_is_a_distractor_and_no_mistake():
    labels = np.r_[np.arange(20) % 5, 5 + np.arange(10)]
    model = load_model(lambda images: OWN[number(images)], preprocessing=PRE, task="embedding")
    report = audit(model, (pictures(labels), labels), attacks="identity")
    assert (report.images, report.clean.score, report.findings[0].code) == (20, 1, "no-match")
    with pytest.raises(InputError, match="no match to find"):
        audit(model, (pictures(labels[20:]), labels[20:]))


@pytest.mark.parametrize(
    "attacks", [["exposure:stops=0"], ["gamma:power=1", "bgr"], ["white-balance:kelvin=6500,tint=0"]]
)
def test_a_shift_that_changes_no_pixel_proves_nothing(attacks):
    report = audit(classifier(5), with_a_rare_class(500, 100, 0), attacks=attacks)
    assert outcomes(report, max_drop="camera=5%") == ("undecided", "undecided")


def test_images_that_the_model_learned_from_are_left_out_or_prove_nothing(tmp_path):
    labels = np.arange(600) % 3
    pixels, model = pictures(labels), classifier(3)
    data = load_data((pixels, labels), classes=["c0", "c1", "c2"])
    model.training_images = signatures_of(torch.from_numpy(pixels[:400]).permute(0, 3, 1, 2))
    held_out = audit(model, data, tmp_path, attacks="exposure:stops=-1")
    assert {row["image_id"] for row in read_rows(tmp_path)} == set(data.ids[400:])
    assert (outcomes(held_out), held_out.provenance.data.passed_over) == (
        ("holds", "passed"),
        {"seen in training": 400},
    )
    assert outcomes(audit(model, data.take(range(400)), attacks="exposure:stops=-1")) == ("undecided", "undecided")


def test_the_split_that_chose_the_model_gives_way_to_the_test_split(model, tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        write_color_folders(tmp_path / split, 40, first_seed=100 * seed)
    assert audit(model, tmp_path, split="train", attacks="exposure").verdict.outcome == "undecided"
    chosen_on = torch.stack([pil_to_tensor(Image.open(file)) for file in load_data(tmp_path, "val").encoded()])
    model.training_images = signatures_of(chosen_on)
    report = audit(model, tmp_path, attacks="exposure")
    assert (report.provenance.data.split, report.verdict.outcome) == ("test", "holds")
