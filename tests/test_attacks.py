import pickle

import pytest
import torch

from tintproof import InputError, mix
from tintproof.attacks import ATTACKS, CCPVariable, parse_attack, resolve_attacks
from tintproof.runtime.randomness import Draws

PIXELS = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
IDS = list("abcdef")


def attacked(attack, rows=slice(None), trial=0):
    return attack.render(PIXELS[rows], attack.draw(Draws.keyed(0, attack.name, trial, IDS[rows])))


@pytest.mark.parametrize("name", ATTACKS)
def test_contract(name):
    attack, before = parse_attack(name), PIXELS.clone()
    result = attacked(attack)
    assert (result.dtype, result.shape) == (torch.uint8, PIXELS.shape)
    assert torch.equal(PIXELS, before)
    assert torch.equal(attacked(attack, slice(2, 3)), result[2:3])
    assert torch.equal(attacked(attack, trial=1), result) == (attack.randomness == "none")
    assert pickle.loads(pickle.dumps(attack)) == attack == type(attack)(**attack.settings)
    assert attack.description().endswith(".")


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
    ],
)
def test_bad_text_gets_a_remedy(text, message):
    with pytest.raises(InputError, match=message):
        parse_attack(text)
