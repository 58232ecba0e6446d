"""What test_devices.py runs in a process of its own. Each part prints its name once it has passed."""

import sys
from pathlib import Path

import second_device
import torch
from toys import COLORS, PLAIN, SHORT, lamp_model, seeded_network, write_lamp_folders

import tintproof
from tintproof.attacks import SUITES
from tintproof.training.recipe import Recipe

CHEAP = {
    "one-pixel": "one-pixel:population=4,generations=1",
    "universal-mix": "universal-mix:tries=2",
    **{name: f"{name}:draws=2" for name in ("ccp-worst", "hsv-search")},
    **{name: f"{name}:steps=2" for name in ("mix-search", "pgd")},
}


def audits(device, data):
    attacks = [CHEAP.get(name, name) for name in SUITES["full"]]
    model = tintproof.load_model(torch.nn.DataParallel(seeded_network()), preprocessing=PLAIN, classes=COLORS)
    there, here = (tintproof.audit(model, data, attacks=attacks, device=each, limit=10) for each in (device, "cpu"))
    assert [each.trials for each in there.attacks.values()] == [each.trials for each in here.attacks.values()]

    def as_a_dict(images):
        return {"logits": images.mean((2, 3)).numpy(), "names": ["a"]}

    function = tintproof.load_model(as_a_dict, preprocessing=PLAIN, classes=COLORS)
    assert tintproof.audit(function, data, attacks="bgr", device=device, restrict_classes=True).clean.accuracy == 1


def hardens(device, data, out):
    options = {"method": "both", "device": device, "max_clean_drop": "40%", "augment": ["exposure:stops=-1", "bgr"]}
    result = tintproof.harden(lamp_model(), data, out=out, **options)
    assert result.model.device.type == "cpu"
    assert tintproof.load_model("toys:Lamp", out).front_end is not None


def trains(device, data, out):
    recipe = SHORT | {"flip": True, "distortion": {"rotation": 5, "blur": 0.5, "erase": 0.1}, "shield_rate": 0.001}
    options = {"recipe": recipe, "preprocessing": {"size": 16}, "device": device, "augment": "fgsm"}
    assert tintproof.train("cifar_quicknet", data, out, **options).device.type == "cpu"


if __name__ == "__main__":
    colors, folder = Path(sys.argv[1]), Path(sys.argv[2])
    Recipe.steps = lambda recipe, per_epoch: 2
    with second_device.available() as name:
        audits(name, colors)
        print("audit")
        hardens(name, write_lamp_folders(folder / "lamps", 30), folder / "hardened")
        print("harden")
        trains(name, colors, folder / "trained")
        print("train")
