import numpy as np
import pytest
import torch
from scipy import stats

from tintproof.runtime.randomness import Draws, _scramble, seeded_torch

IDS = [f"test/{row}" for row in range(2000)]


def test_scrambling_is_splitmix64():
    """The first outputs of the reference generator from state 0."""
    states = np.arange(1, 3, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    assert _scramble(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_draws_are_uniform_and_uncorrelated():
    values = torch.cat([Draws.keyed(0, "a", trial, IDS).uniform(9) for trial in (0, 1)], 1).numpy()
    assert stats.kstest(values.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(values.T) - np.eye(18)).max() < 0.09


def test_a_draw_does_not_depend_on_its_neighbors():
    assert torch.equal(Draws.keyed(0, "a", 3, IDS).uniform(9)[7], Draws.keyed(0, "a", 3, [IDS[7]]).uniform(9)[0])


@pytest.mark.parametrize("other", [(1, "a", 0), (2**32, "a", 0), (-1, "a", 0), (0, "b", 0), (0, "a", 1)])
def test_every_part_of_the_key_matters(other):
    assert not np.isin(Draws.keyed(*other, IDS).keys(), Draws.keyed(0, "a", 0, IDS).keys()).any()


def test_seeding_torch_uses_high_bits_and_restores_the_callers_state():
    before, values = torch.get_rng_state(), []
    for seed in (0, 2**32, 0):
        with seeded_torch(seed, "a"):
            values.append(torch.rand(1).item())
    assert values[0] == values[2] != values[1]
    assert torch.equal(torch.get_rng_state(), before)
