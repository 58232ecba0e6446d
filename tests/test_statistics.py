import numpy as np
import pytest
from interval_coverage import PROTOCOLS, World, coverage
from scipy.stats import binomtest

from tintproof.report.statistics import Design, difference, rate, relative_drop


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
