import copy
import pickle
from dataclasses import fields

import pytest
import torch
from toys import small_network

from tintproof import Batch, InputError, mix
from tintproof.attacks import ATTACKS, SUITES, Search, Sweep, parse_attack, resolve_attacks
from tintproof.attacks.base import TargetModel
from tintproof.attacks.ccp import CCPVariable
from tintproof.runtime.randomness import Draws, seeded_torch

PIXELS = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PIXELS[0], PIXELS[1] = 0, 255
IDS = list("abcdef")
CHEAP = {"population": 10, "generations": 3, "tries": 5, "draws": 10}
# How far an attack may move a value, in levels, and how many pixels it may touch.
LARGEST_CHANGE = {"fgsm": 8, "pgd": 8, "mix-search": 77, "universal-mix": 77, "identity": 0}
MOST_PIXELS = {"one-pixel": 1, "random-pixel": 1}


def attacked(attack, rows=slice(None), trial=0):
    return attack.render(PIXELS[rows], attack.draw(Draws.keyed(0, attack.name, trial, IDS[rows])))


def proposed(attack, network, rows=slice(None)):
    if not isinstance(attack, Search):
        return attacked(attack, rows)
    target = TargetModel(network, batch_size=4)
    ready = attack.fitted([Batch(PIXELS.flip(-1), None, IDS)], target, Draws.keyed(0, "", 0, ["fit"]))
    targets = network(PIXELS / 255).argmax(1)
    state = ready.run(PIXELS[rows], targets[rows], target, Draws.keyed(0, attack.name, 0, IDS[rows]))
    assert 1 <= state.queries.min() <= state.queries.max() <= attack.budget(target)
    result = attack.render(PIXELS[rows], state.worst)
    assert (network(result / 255).argmax(1) != targets[rows]).tolist() == state.broken.tolist()
    return result


@pytest.mark.parametrize("name", ATTACKS)
def test_contract(name):
    with seeded_torch(0, "contract"):
        network = small_network().eval()
    attack = ATTACKS[name](**{each.name: CHEAP[each.name] for each in fields(ATTACKS[name]) if each.name in CHEAP})
    pixels_before, network_before = PIXELS.clone(), copy.deepcopy(network)

    result = proposed(attack, network)
    assert (result.dtype, result.shape) == (torch.uint8, PIXELS.shape)
    assert torch.equal(result, PIXELS) == (name == "identity")
    change = (result.int() - PIXELS).abs()
    assert change.max() <= LARGEST_CHANGE.get(name, 255)
    assert change.any(1).flatten(1).sum(1).max() <= MOST_PIXELS.get(name, 64)
    assert torch.equal(proposed(attack, network, slice(2, 3)), result[2:3])

    assert torch.equal(PIXELS, pixels_before)
    assert all(map(torch.equal, network.state_dict().values(), network_before.state_dict().values()))
    assert all(parameter.grad is None for parameter in network.parameters())
    assert pickle.loads(pickle.dumps(attack)) == attack == type(attack)(**attack.settings)
    assert parse_attack(*resolve_attacks(attack)) == attack
    assert attack.description().endswith(".")


@pytest.mark.parametrize("name", [name for name in ATTACKS if issubclass(ATTACKS[name], Sweep)])
def test_every_level_is_finite_and_the_neutral_one_changes_nothing(name):
    sweep, draws = ATTACKS[name](), Draws.keyed(0, name, 0, IDS)
    assert all(sweep.apply(PIXELS / 255, sweep.at(level, draws)).isfinite().all() for level in sweep.levels())
    if sweep.neutral:
        assert torch.equal(attacked(ATTACKS[name](**{key: (value,) for key, value in sweep.neutral.items()})), PIXELS)


def test_suites():
    assert list(resolve_attacks()) == SUITES["standard"]
    assert list(resolve_attacks("gamma:power=2/3", "quick")) == [*SUITES["quick"], "gamma:power=2/3"]
    assert SUITES["full"] == list(ATTACKS)


@pytest.mark.parametrize(("name", "distinct"), [("ccp-fixed", 1), ("ccp-variable", 6)])
def test_schemes_share_a_matrix_or_not(name, distinct):
    attack = parse_attack(f"{name}:scale=1,bias=30,low=0.25,high=0.5")
    weights = attack.draw(Draws.keyed(0, name, 0, IDS))
    assert len(weights.unique(dim=0)) == distinct
    assert 0.25 <= weights.min() < weights.max() <= 0.5
    assert torch.equal(attacked(attack), mix(PIXELS, weights, scale=1, bias=30))


def test_controls():
    assert torch.equal(attacked(parse_attack("identity")), PIXELS)
    assert torch.equal(attacked(parse_attack("bgr")), PIXELS[:, [2, 1, 0]])
    gray = PIXELS.double().mean(1, keepdim=True).round().expand_as(PIXELS)
    assert torch.equal(attacked(parse_attack("grayscale")).double(), gray)


def test_typed_settings_beat_shared_options_and_the_text_is_the_key():
    chosen = resolve_attacks(["ccp-fixed: scale = 3", "ccp-variable", "bgr", CCPVariable(bias=5)], scale=1, bias=30)
    assert list(chosen) == ["ccp-fixed: scale = 3", "ccp-variable", "bgr", "ccp-variable:bias=5"]
    assert [(each.settings.get("scale"), each.settings.get("bias")) for each in chosen.values()] == [
        (3, 30),
        (1, 30),
        (None, None),
        (2, 5),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ccp", "Choose from: ccp-variable"),
        ("ccp-fixed:size=2", "scale, bias, low, high"),
        ("ccp-fixed:scale", "setting=value"),
        ("ccp-fixed:scale=big", "valid number"),
        ("ccp-fixed:scale=nan", "finite"),
        ("ccp-fixed:scale=0", "above 0"),
        ("ccp-fixed:low=2", "above high"),
        ("bgr:scale=2", "no settings"),
        ("exposure:stops=1,2", "a/b/c for several"),
        ("white-balance:kelvin=3000/50", "between 1000 and 15000"),
        ("channel-order:order=rrr", "'rbg'"),
        ("mix-search:eps=nan", "between 0 and 1"),
        ("hue:images=0", "at least 1"),
    ],
)
def test_bad_text_gets_a_remedy(text, message):
    with pytest.raises(InputError, match=message):
        parse_attack(text)


@pytest.mark.parametrize("name", ["white-balance", "channel-gains", "exposure", "gamma", "camera-matrix"])
def test_tables_of_levels_give_what_the_equations_do(name):
    attack = parse_attack(name)
    parameters = attack.draw(Draws.keyed(0, name, 0, IDS))
    expected = (attack.apply(PIXELS / 255, parameters).clamp(0, 1) * 255).round()
    assert torch.equal(attack.render(PIXELS, parameters).float(), expected)
