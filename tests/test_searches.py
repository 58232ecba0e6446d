import foolbox
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from toys import COLORS, PLAIN, ChannelMeans, read_rows, write_color_folders

from tintproof import InputError, audit, load_model
from tintproof.attacks import parse_attack
from tintproof.attacks.base import TargetModel
from tintproof.runtime.randomness import Draws, seeded_torch

GENERATOR = torch.Generator().manual_seed(0)
FLAT = torch.randint(40, 190, (200, 3, 1, 1), dtype=torch.uint8, generator=GENERATOR).expand(-1, -1, 2, 2)
NOISE = torch.randint(256, (60, 3, 8, 8), dtype=torch.uint8, generator=GENERATOR)


def searched(text, network, pixels, gradients=True):
    attack, target = parse_attack(text), TargetModel(network, 64, gradients)
    draws = Draws.keyed(0, attack.name, 0, [str(row) for row in range(len(pixels))])
    state = attack.run(pixels, network(pixels / 255).argmax(1), target, draws)
    return state, attack.render(pixels, state.worst)


class Detached(ChannelMeans):
    def forward(self, images):
        return super().forward(images).detach()


@pytest.mark.parametrize("gradients", [True, False])
def test_mix_search_finds_the_known_optimum(gradients):
    """The best matrix takes eps times the sum of the channels from the leader, and gives as much to its rival."""
    first, second, _ = FLAT[:, :, 0, 0].float().sort(descending=True).values.T
    slack = 2 * 0.1 * FLAT[:, :, 0, 0].sum(1) - (first - second)
    state, _ = searched("mix-search:eps=0.1", ChannelMeans(), FLAT, gradients)
    clear = (slack.abs() > 1).numpy()
    assert 0 < state.broken.sum() < 200
    assert (state.broken == (slack > 0).numpy())[clear].all()
    assert (state.worst - torch.eye(3)).abs().max() <= 0.1 + 1e-6


def test_a_broken_image_costs_no_more_queries():
    state, _ = searched("mix-search:eps=0.1", ChannelMeans(), FLAT, gradients=False)
    assert (state.queries[~state.broken] == 300).all()
    assert np.median(state.queries[state.broken]) < 10
    assert state.model.queries == state.queries.sum()


@pytest.fixture(scope="module")
def network():
    with seeded_torch(0, "searches"):
        return nn.Sequential(
            nn.InstanceNorm2d(3), nn.Conv2d(3, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(216, 4)
        ).eval()


@pytest.mark.parametrize(
    ("text", "peer"),
    [
        ("fgsm:eps=4", foolbox.attacks.FGSM()),
        ("pgd:eps=4,steps=10", foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=10, random_start=False)),
    ],
)
def test_gradient_attacks_agree_with_foolbox(network, text, peer):
    asked = []
    state, _ = searched(text, lambda images: asked.append(images) or network(images), NOISE)
    model, labels = foolbox.PyTorchModel(network, (0, 1), device="cpu"), network(NOISE / 255).argmax(1)
    _, theirs, fooled = peer(model, NOISE / 255, labels, epsilons=4 / 255)
    assert 0 < fooled.sum() < len(NOISE)
    assert state.broken.tolist() == fooled.tolist()
    # Ours stops at the first break, so only the survivors have taken every step.
    last_step = (asked[-1] * 255).round()
    assert all((last_step == (image * 255).round()).flatten(1).all(1).any() for image in theirs[~fooled])


def test_one_pixel_finds_what_random_pixels_do_not():
    """The model looks at one pixel, and gives way only if that is almost pure red."""

    def network(images):
        red, green, blue = images[:, :, 2, 5].unbind(1)
        return torch.stack([torch.full_like(red, 0.98), red - green - blue], 1)

    state, result = searched("one-pixel:population=200,generations=40", network, NOISE[:10])
    assert state.broken.sum() >= 9
    assert (result[state.broken, 0, 2, 5] > 245).all()


def test_noise_has_the_stated_deviation():
    attack, gray = parse_attack("noise:sigma=10"), torch.full((4, 3, 32, 32), 128, dtype=torch.uint8)
    noise = attack.render(gray, attack.draw(Draws.keyed(0, "", 0, list("abcd")))).float() - 128
    assert (noise.mean(), noise.std()) == pytest.approx((0, 10), abs=0.3)


def test_the_worst_of_k_draws_follows_the_odds_and_agrees_with_shorter_searches(model, tmp_path):
    data = write_color_folders(tmp_path, 100)
    long, short = audit(model, data, attacks=["ccp-worst:draws=5", "ccp-worst:draws=2"]).attacks.values()
    assert [point.queries for point in long.search.curve] == [1, 2, 5]
    assert all(point.ci95[0] < 3.0**-point.queries < point.ci95[1] for point in long.search.curve)
    assert (long.search.curve[1].accuracy, long.search.curve[2].accuracy) == (short.accuracy, long.accuracy)


def test_an_image_that_is_wrong_when_clean_never_counts_and_is_not_searched(model, colors, tmp_path):
    (colors / "red/0.png").rename(colors / "blue/mislabeled.png")
    result = audit(model, colors, tmp_path / "run", attacks="mix-search:eps=0.01").attacks["mix-search:eps=0.01"]
    (row,) = (row for row in read_rows(tmp_path / "run") if row["queries"] == 0)
    assert (result.accuracy, result.drop, row["image_id"], row["parameters"]) == (29 / 30, 0, "blue/mislabeled.png", [])


@pytest.mark.parametrize(
    "text", ["ccp-worst", "mix-search:eps=0.3", "hsv-search", "pgd:eps=70", "one-pixel:population=4,generations=1"]
)
def test_stored_parameters_replay(model, colors, tmp_path, text):
    audit(model, colors, tmp_path / "run", attacks=text)
    for row in (row for row in read_rows(tmp_path / "run") if row["attack"] == text):
        pixels = torch.from_numpy(np.array(Image.open(colors / row["image_id"]))).permute(2, 0, 1)[None]
        logits = model(parse_attack(text).render(pixels, torch.tensor([row["parameters"]])) / 255)
        assert logits.softmax(1)[0, row["prediction"]].item() == pytest.approx(row["confidence"])


def test_universal_mix_is_one_matrix_scored_on_images_it_never_saw(colors, tmp_path, monkeypatch):
    attack, seen = parse_attack("universal-mix:eps=0.3"), []
    fitted = type(attack).fitted
    monkeypatch.setattr(
        type(attack), "fitted", lambda self, batches, *rest: seen.extend(batches[0].ids) or fitted(self, batches, *rest)
    )
    model = load_model(nn.Sequential(ChannelMeans()), preprocessing=PLAIN | {"std": 0.05}, classes=COLORS)
    (result,) = audit(model, colors, tmp_path / "run", attacks=attack).attacks.values()
    rows = [row for row in read_rows(tmp_path / "run") if row["attack"] != "clean"]
    assert (len(seen), len(rows), len({*seen, *(row["image_id"] for row in rows)})) == (15, 15, 30)
    assert len({tuple(row["parameters"]) for row in rows}) == 1
    assert result.accuracy < 0.5


def test_without_gradients_color_searches_use_queries_and_gradient_attacks_are_refused(colors):
    model = load_model(Detached(), preprocessing=PLAIN, classes=COLORS)
    (result,) = audit(model, colors, attacks="mix-search:eps=0.3").attacks.values()
    assert (result.search.budget, result.accuracy) == (300, 0)
    with pytest.raises(InputError, match="fgsm needs gradients"):
        audit(model, colors, attacks="fgsm")
