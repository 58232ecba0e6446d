import numpy as np
import pytest
from interval_coverage import HARMS, PROTOCOLS, World, bootstrap_coverage, coverage, simulated_audit, tagger_sample
from scipy.stats import beta, binomtest, t

from tintproof.stats.figures import AttackSpec, Strength
from tintproof.stats.intervals import Design, difference, images_needed, net_losses, rate, relative_drop
from tintproof.stats.rows import Outcomes
from tintproof.stats.scores import Scorer


def first(count, total):
    return np.arange(total) < count


@pytest.mark.parametrize(("hits", "total"), [(0, 20), (19, 20), (20, 20), (1, 1), (9339, 10000)])
def test_one_row_for_each_image_gives_clopper_pearson(hits, total):
    expected = binomtest(hits, total).proportion_ci(method="exact")
    assert rate(first(hits, total), Design(np.arange(total))).interval == pytest.approx(tuple(expected))


def test_repeating_the_same_rows_adds_no_certainty():
    once = rate(first(80, 100), Design(np.arange(100)))
    repeated = rate(np.tile(first(80, 100), 30), Design(np.tile(np.arange(100), 30)))
    assert repeated == pytest.approx(once)


def test_a_large_paired_difference_approaches_the_textbook_interval():
    total, lost, gained = 10_000, 1500, 300
    clean, attacked = first(9000, total), first(9000 + gained, total) & ~first(lost, total)
    value = (lost - gained) / total
    half = 1.96 * np.sqrt((lost + gained) / total - value**2) / np.sqrt(total)
    design = Design(np.arange(total))
    assert difference(clean, attacked, design) == pytest.approx((value, value - half, value + half), abs=3e-4)
    assert relative_drop(clean, attacked, design).value == pytest.approx(value / 0.9)


def test_no_disagreement_still_leaves_doubt():
    same = first(10, 20)
    assert difference(same, same, Design(np.arange(20))) == pytest.approx((0, -0.168, 0.168), abs=1e-3)


def test_relative_drop_is_undefined_without_clean_accuracy():
    assert relative_drop(first(0, 5), first(1, 5), Design(np.arange(5))) is None


def test_one_matrix_says_nothing_about_the_others():
    estimate = rate(first(800, 1000), Design(np.arange(1000), np.zeros(1000, int)))
    assert estimate.high - estimate.low > 0.9


@pytest.mark.parametrize("crossed", [True, False])
@pytest.mark.parametrize("deviation", [0, 0.08])
def test_spread_between_matrices_is_freed_of_sampling_noise(crossed, deviation):
    random = np.random.default_rng(0)
    matrices = np.repeat(np.arange(1000), 50)
    images = np.tile(np.arange(50), 1000) if crossed else np.arange(50_000)
    chance = 0.6 + deviation * random.normal(size=1000)[matrices] + random.uniform(-0.2, 0.2, 50_000)[images]
    hits = (random.random(50_000) < chance).astype(float)
    assert Design(images, matrices).between_matrices(hits) == pytest.approx(deviation**2, abs=7e-4)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_intervals_cover_the_truth(protocol):
    """One row of the grid that benchmarks/interval_coverage.py runs in full."""
    assert coverage(World.at(0.95), *PROTOCOLS[protocol], count=20, repeats=300).min() >= 0.93


def clopper_pearson(share, size):
    return beta.ppf(0.025, share * size, (1 - share) * size + 1), beta.ppf(0.975, share * size + 1, (1 - share) * size)


def test_trials_that_disagree_count_by_the_variance_of_the_images_means():
    hits = np.random.default_rng(0).random((50, 8)) < 0.7
    share, design = hits.mean(), Design(np.arange(50).repeat(8))
    variance = hits.mean(1).var() / 50
    unseen = ((1 - share) ** 2 + (0 - share) ** 2) / 50**2  # An image that always passes, and one that always fails.
    assert design.image_variance(hits.ravel().astype(float)) == pytest.approx(variance)
    size = share * (1 - share) / (variance + unseen)
    assert rate(hits.ravel(), design).interval == pytest.approx(clopper_pearson(share, size))


def test_the_variance_between_matrices_is_how_much_more_rows_agree_when_they_share_one():
    random = np.random.default_rng(0)
    images, matrices = random.integers(0, 9, 40), random.integers(0, 4, 40)
    values = matrices + random.normal(size=40)
    products = np.outer(values - values.mean(), values - values.mean())
    other_image, same_matrix = images[:, None] != images, matrices[:, None] == matrices
    expected = products[other_image & same_matrix].mean() - products[other_image & ~same_matrix].mean()
    assert Design(images, matrices).between_matrices(values) == pytest.approx(expected)
    assert Design(np.arange(40), np.arange(40)).between_matrices(values) == 0


def test_few_matrices_widen_by_students_t_and_for_skew():
    matrices = np.arange(10).repeat(100)
    hits, design = np.tile(np.arange(100), 10) < 50 + 4 * matrices, Design(np.arange(1000), matrices)
    share, widening = hits.mean(), t.ppf(0.975, 9) / 1.959964 * 1.7
    between = design.between_matrices(hits.astype(float)) / 10
    size = 1 / (1 / 1000 + widening**2 * between / (share * (1 - share)))
    assert rate(hits, design).interval == pytest.approx(clopper_pearson(share, size))


def test_a_relative_drop_is_the_drop_over_the_clean_accuracy_and_never_narrower():
    design, clean = Design(np.arange(1000)), first(500, 1000)
    loses, gains = first(400, 1000), first(900, 1000)
    assert relative_drop(clean, loses, design) == pytest.approx(np.divide(difference(clean, loses, design), 0.5))
    # By the delta method, the ratio of the two means has this variance.
    deviation = np.sqrt(np.var(gains - 1.8 * clean) / 1000) / 0.5
    estimate = relative_drop(clean, gains, design)
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * deviation, rel=0.05)


def test_images_needed_go_by_the_end_of_the_interval_that_faces_the_limit():
    assert images_needed(1000, 0.1, (0.07, 0.16), 0.13) in (4400, 4500)
    assert images_needed(1000, 0.1, (0.07, 0.16), 0.09) in (9900, 10_000)
    assert images_needed(100, 0, (0, 0.036), 0.01) == 400  # While nothing fails, in proportion.
    assert images_needed(1000, 0.1, (0.07, 0.16), 0.1) is None


@pytest.mark.parametrize("sample_sizes", [(200,), (200, 400), (200, 400, 800, 1600)])
def test_the_looks_share_one_error_rate(sample_sizes):
    spec = AttackSpec("any", "", "plausible", "camera", {}, "none", sample_sizes)
    assert sum(spec.tail_at(images) for images in sample_sizes) == pytest.approx(0.025)


def test_the_worst_strengths_interval_reaches_as_low_as_any_strengths():
    images, trials = np.r_[np.arange(400), np.arange(20)], np.repeat([0, 1], [400, 20])
    answers = np.r_[first(80, 400), first(3, 20)].astype(int)  # 20% wrong of many, and 15% of a few.
    outcomes = Outcomes(images, images, trials, 0 * images, 0 * images, answers, 0 * images, 0 * images)
    spec = AttackSpec("any", "", "plausible", "camera", {}, "none", (400,), (Strength("a", {}), Strength("b", {})))
    result = Scorer(outcomes.take(np.arange(400)), ["right", "wrong"]).measure("any", spec, outcomes)
    assert (result.sweep.worst, result.accuracy) == (0, 0.8)
    assert result.ci95[0] == pytest.approx(binomtest(17, 20).proportion_ci().low)
    assert result.ci95[1] == pytest.approx(binomtest(320, 400).proportion_ci(0.975).high)


def test_many_small_samples_at_once_get_the_paired_interval_of_each():
    cases = np.array([(0, 0, 20), (10, 0, 14), (30, 5, 60), (3, 9, 200)])
    together = np.transpose(net_losses(cases[:, 0] / cases[:, 2], cases[:, 1] / cases[:, 2], cases[:, 2], 0.025))
    for (lost, gained, total), estimate in zip(cases, together, strict=True):
        alone = difference(first(lost, total), first(gained, total)[::-1], Design(np.arange(total)))
        assert tuple(estimate) == pytest.approx(alone)


def test_maps_interval_covers_the_truth_though_few_images_flatter_it():
    ((score, drop, bias),) = bootstrap_coverage(tagger_sample, [25], repeats=100, population=10_000)
    assert (min(score, drop) >= 0.93, bias > 0.03) == (True, True)


@pytest.mark.parametrize(
    ("world", "outcomes"),
    [
        ("No condition costs anything", {"passed"}),
        ("The same, and margins do not show it", {"undecided"}),
        ("Most cost 2 points, and one 15", {"failed"}),
        ("One costs a class of 3% half of its images", {"undecided", "failed"}),
    ],
)
def test_a_simulated_audit_passes_only_what_is_within_the_limit(world, outcomes):
    """A few of the runs that benchmarks/interval_coverage.py makes."""
    random = np.random.default_rng(1)
    assert {simulated_audit(HARMS[world], 1000, random).outcome for _ in range(3)} <= outcomes
