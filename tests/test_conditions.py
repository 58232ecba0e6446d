"""Conditions as users type them, the attacks that they become, and the camera model behind the combined ones."""

import shlex

import numpy as np
import pytest
import torch
from test_verdict import LAMP
from toys import lamp_model, write_lamp_folders

from tintproof import InputError, audit, gate, load_model, load_report
from tintproof.attacks import parse_attack
from tintproof.attacks.camera import Combined, Corners
from tintproof.attacks.catalog import camera_attacks
from tintproof.color.camera import Shot
from tintproof.conditions import EVERYDAY, NEUTRAL, PRESETS, read_conditions
from tintproof.runtime.randomness import Draws

IDS = [str(number) for number in range(4000)]


@pytest.mark.parametrize(
    "typed",
    [
        "kelvin=3000..6500,stops=-1..1",
        " Kelvin = 3000K .. 6500 K , stops=+1..-1, ",
        {"kelvin": [3000, 6500], "stops": "-1..1"},
    ],
)
def test_ranges_alone_leave_the_rest_neutral(typed):
    conditions = read_conditions(typed)
    assert conditions.varied_ranges == {"kelvin": (3000, 6500), "stops": (-1, 1)}
    assert str(conditions) == "kelvin=3000..6500,stops=-1..1"


def test_ranges_change_a_preset_and_every_text_reads_back():
    changed = read_conditions("stops=-3..1,Phone,leak=0.3")
    assert changed.varied_ranges == PRESETS["phone"].varied_ranges | {"stops": (-3, 1), "leak": (0, 0.3)}
    for conditions in (changed, EVERYDAY.halved(), *PRESETS.values()):
        assert read_conditions(str(conditions)) == conditions
    assert [str(each) for each in PRESETS.values()] == list(PRESETS)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("inside", "Choose from: everyday, phone"),
        ("indoor,night", "more than one preset"),
        ("stops=1,stops=2", "more than one stops"),
        ("kelvin=3000-6500", "two dots"),
        ("kelvin=3..6.5", "between 1000 and 15000"),
        ("stops=nan", "takes a number"),
        ("stops=", "takes a number"),
        ("lux=3..5", "no setting 'lux'"),
        ("leak=-0.1..0.1", "between 0 and 1"),
        ("stops=0", "changes nothing"),
        ("", "changes nothing"),
        (3000, "as text"),
    ],
)
def test_a_mistake_names_the_option_and_the_remedy(typed, message):
    with pytest.raises(InputError, match=f"--conditions .*{message}"):
        read_conditions(typed)


def test_everyday_has_the_strengths_that_earlier_runs_had_so_that_they_still_pair():
    earlier = ["white-balance", "channel-gains", "exposure", "gamma", "hue:degrees=-15/-5/5/15"]
    earlier += ["saturation:factor=0.5/0.75/1.5/2", "camera-matrix:leak=0.1/0.2"]
    assert list(camera_attacks(EVERYDAY).values()) == [*map(parse_attack, earlier), Corners(), Combined()]


def test_only_what_varies_is_tested_at_both_ends_and_between():
    attacks = camera_attacks(read_conditions("kelvin=2700..4500,stops=-3..0"))
    assert {key: [level.label for level in attack.levels()] for key, attack in attacks.items()} == {
        "white-balance": ["2700 K", "3000 K", "4000 K", "4500 K"],
        "channel-gains": ["2700 K", "3000 K", "4500 K"],
        "exposure": ["-3 stops", "-2 stops", "-1 stops"],
        "corners": ["2700 K, -3 stops", "4500 K, -3 stops"],
        "combined": [],
    }


def test_random_shots_fill_their_ranges_and_stay_within():
    conditions = PRESETS["microscope"]
    shots = Shot.unpacked(camera_attacks(conditions)["combined"].draw(Draws.keyed(0, "", 0, IDS)))
    ranges = conditions.ranges | {"leaks": (-0.1, 0.1), "stains": (0.7, 1.3)}
    for name in ranges.keys() & set(Shot._fields):
        low, high = ranges[name]
        assert tuple(getattr(shots, name).aminmax()) == pytest.approx((low, high), abs=(high - low) / 100), name
    assert float(shots.kelvin.median()) == pytest.approx(2 / (1 / 3000 + 1 / 6500), rel=0.02)


def rendered(attack, pixels):
    return attack.render(pixels, attack.draw(Draws.keyed(0, "", 0, IDS[: len(pixels)])))


@pytest.mark.parametrize(
    ("conditions", "sweep"),
    [
        ("kelvin=3000,tint=0.01", "white-balance:kelvin=3000,tint=0.01"),
        ("stops=-2,noise=0", "exposure:stops=-2"),
        ("stops=1", "exposure:stops=1"),
        ("gamma=2", "gamma:power=2"),
        ("saturation=0.5", "saturation:factor=0.5"),
    ],
)
def test_one_setting_of_the_camera_model_is_its_sweep(conditions, sweep):
    pixels = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    combined = rendered(camera_attacks(read_conditions(conditions))["combined"], pixels)
    assert (combined.int() - rendered(parse_attack(sweep), pixels)).abs().max() <= 1


def test_a_dark_photo_has_the_shot_noise_of_its_light():
    """A fifth of white is 500 of 2,500 electrons. A quarter of the light gathers 125, whose variance is that too."""
    level = 1.055 * 0.2 ** (1 / 2.4) - 0.055
    attack, draws = Corners((6500,), (0,), (-2,), noise=0.02), Draws.keyed(0, "", 0, IDS[:2])
    dark = attack.apply(torch.full((2, 3, 128, 128), level), attack.at(attack.levels()[0], draws))
    electrons = 2500 * ((dark + 0.055) / 1.055) ** 2.4
    own_noise = 500 / 4**2  # A real photo brings this much of it along.
    assert (float(electrons.mean()), float(electrons.var()) + own_noise) == pytest.approx((125, 125), rel=0.03)
    assert abs(np.corrcoef(dark[0].flatten(), dark[1].flatten())[0, 1]) < 0.02


def test_narrowing_keeps_to_both_ranges():
    narrowed = read_conditions("kelvin=2700..4000,stops=-2..2").within({"kelvin": (5000, 6500), "stops": (-1, 3)})
    assert narrowed.varied_ranges == {"stops": (-1, 2)}
    assert (EVERYDAY.covers(PRESETS["phone"]), EVERYDAY.covers(PRESETS["indoor"])) == (True, False)
    assert narrowed.covers(NEUTRAL)


def test_a_config_file_states_them_a_run_stores_them_and_each_command_carries_them(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lamp_folders(tmp_path / "photos", 150)
    (tmp_path / "model.toml").write_text('conditions = "stops=-0.1..0.1"')
    output = cli("audit", *LAMP, "photos", "--config", "model.toml", "--out", "mild")
    assert output.startswith("Holds under your conditions: within 0.1 stops.")
    (command,) = (shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  tintproof"))
    assert command == ["gate", "mild", "--conditions", "stops=-0.1..0.1", "--max-drop", "5%"]
    assert "The gate passed." in cli(*command)
    assert "Audit again with --conditions indoor" in cli(
        "gate", "mild", "--conditions=indoor", "--max-drop=5%", expect=2
    )

    output = cli("audit", *LAMP, "photos", "--config", "model.toml", "--conditions", "night", "--out", "dark")
    assert "--from dark --conditions night" in output
    assert load_report("dark").provenance.settings.conditions == PRESETS["night"]


def test_a_config_files_conditions_add_no_attack_but_the_option_does(tmp_path):
    (tmp_path / "model.toml").write_text("[conditions]\nstops = [-1, 1]")
    model, data = load_model(lamp_model(), config=tmp_path / "model.toml"), write_lamp_folders(tmp_path / "data", 10)
    assert list(audit(model, data, attacks="bgr").attacks) == ["bgr"]
    report = audit(model, data, attacks="bgr", conditions="gamma=1..2")
    assert {key: each.named for key, each in report.attacks.items()} == {"gamma": False, "combined": False, "bgr": True}
    with pytest.raises(InputError, match="with attacks of its own"):
        gate(audit(model, data, attacks="exposure"), max_drop="5%", conditions="stops=1")
    (tmp_path / "model.toml").write_text('conditions = "inside"')
    with pytest.raises(InputError, match=r"In .*model.toml, conditions 'inside'"):
        load_model(lamp_model(), config=tmp_path / "model.toml")
