import csv
import itertools
from dataclasses import replace

import pytest
import timm
import torch
from toys import write_color_folders

from tintproof import InputError, audit, load_model, load_report, reproduce, train
from tintproof.models.architectures import build_network
from tintproof.models.timm_models import describe_timm
from tintproof.paper import reproduce as reproducing
from tintproof.paper.study import RECIPES, headline, plan_jobs, published, study
from tintproof.runtime.randomness import Draws
from tintproof.training import train as starting_point
from tintproof.training.augment import distort
from tintproof.training.recipe import Distortion, resolve_recipe


def test_the_abstracts_figures_follow_from_the_published_tables():
    assert [int(figure) for figure in headline()] == [41, 63]


def test_published_means_agree_with_published_trials():
    runs = [run for models in published().values() for defenses in models.values() for run in defenses.values()]
    attacks = [attack for run in runs for attack in run.attacks.values() if attack.trials]
    assert (len(runs), len(attacks)) == (27, 52)
    assert all(sum(attack.trials) / 30 == pytest.approx(attack.mean, abs=0.03) for attack in attacks)


def rate(dataset, model, epoch, steps_per_epoch=781):
    (job,) = plan_jobs(dataset, "paper", [model], ["none"])
    steps = job.recipe.epochs * steps_per_epoch
    return job.recipe.learning_rate * job.recipe.rate_factor(epoch * steps_per_epoch, steps)


def test_schedules_are_the_notebooks():
    assert [rate("cifar10", "vgg16", epoch) for epoch in (0, 19, 20, 174)] == [0.1, 0.1, 0.05, 0.1 / 256]
    expected = [1e-3, 1e-4, 1e-5, 1e-6, 5e-7]
    assert [rate("cifar10", "resnet56", epoch) for epoch in (79, 80, 120, 160, 180)] == pytest.approx(expected)
    # A half cycle of 4,686 steps is six epochs. The second peak is half as high, and each phase starts anew.
    expected = [1e-4, 6e-4, 1e-4, 3.5e-4, 6e-5]
    assert [rate("tiny-imagenet", "vgg16", epoch) for epoch in (0, 6, 12, 18, 54)] == pytest.approx(expected)


def test_distortions_move_pixels_as_they_say():
    image = torch.zeros(200, 3, 17, 33, dtype=torch.uint8)
    image[..., 8, 22] = 255
    draws = Draws.keyed(0, "", 0, [str(row) for row in range(200)])
    turned = distort(image, draws, Distortion(rotation=180))[:, 0].flatten(1).argmax(1)
    radii = torch.hypot(turned // 33 - 8.0, turned % 33 - 16.0)
    assert (radii - 6).abs().max() < 0.8
    assert len(turned.unique()) > 20
    blurred = distort(image, draws, Distortion(blur=0.5))[:, 0].float()
    assert (blurred.sum((1, 2)) - 255).abs().max() <= 4
    # At a sigma of 0.5 a neighbor weighs exp(-2), which leaves 62% in the middle.
    assert tuple(map(float, blurred.amax((1, 2)).aminmax())) == (pytest.approx(158, abs=8), 255)
    assert (distort(image * 0 + 9, draws, Distortion(erase=0.25)) == 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.fixture
def unpublished(monkeypatch):
    """Random weights in place of each download, and a narrow head in place of VGG's half a gigabyte."""

    def built(name):
        return describe_timm(build_network(name, **({"mlp_ratio": 0.01} if "vgg" in name else {})))

    monkeypatch.setattr(starting_point, "download_timm", built)


@pytest.mark.parametrize(
    ("dataset", "model"), [(name, model) for name, each in study().datasets.items() for model in each.models]
)
def test_every_recipe_trains_and_is_audited(dataset, model, tmp_path, unpublished):
    (job,) = plan_jobs(dataset, "paper", [model], ["ccp"])
    assert plan_jobs(dataset, "quick", [model])[0].recipe.epochs < job.recipe.epochs
    data, recipe = write_color_folders(tmp_path / "data", 1), job.recipe.model_copy(update={"max_steps": 1})
    trained = train(job.architecture, data, tmp_path / "m", recipe=recipe, preprocessing={"size": 32})
    report = audit(trained, data, attacks="ccp-variable")
    assert (report.images, "nan-outputs" in [finding.code for finding in report.findings]) == (3, False)


def test_our_own_recipe_trains_behind_a_shield(tmp_path, unpublished):
    data, recipe = write_color_folders(tmp_path / "data", 1), RECIPES / "tiny-imagenet-convnext.toml"
    assert train("convnext_atto", data, tmp_path / "m", recipe=recipe, preprocessing={"size": 32}).front_end is not None


def test_at_the_quick_budget_every_defense_takes_as_many_steps():
    jobs = plan_jobs("cifar10", "quick", ["resnet56"])
    assert [(job.recipe.epochs, job.recipe.color_draws) for job in jobs] == [
        (2, "fixed-copy"),
        *[(1, "fixed-copy")] * 2,
    ]
    assert {job.recipe.epochs for job in plan_jobs("cifar10", "paper", ["resnet56"])} == {200}


def test_a_copied_recipe_sets_the_attack_and_the_input(cli, colors, tmp_path, unpublished):
    cli(
        "train",
        "test_resnet",
        colors,
        "--recipe",
        RECIPES / "tiny-imagenet-vgg16.toml",
        "--epochs",
        1,
        "--out",
        tmp_path / "m",
    )
    assert load_model(tmp_path / "m").preprocessing.size == (64, 64)
    assert '"bias": 30' in (tmp_path / "m/tintproof.json").read_text()


def test_a_head_starts_from_the_published_rows_of_its_classes(tmp_path, monkeypatch):
    network = timm.create_model("test_resnet.r160_in1k")
    rows = network.get_classifier().weight[[1, 0]].clone()
    monkeypatch.setattr(starting_point, "download_timm", lambda name: describe_timm(network))
    started = starting_point._starting_network(
        "", ["goldfish", "n01440764"], resolve_recipe("scratch", {"pretrained": True})
    )
    assert torch.equal(started.get_classifier().weight, rows)


def test_a_dry_run_needs_no_data_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = cli("reproduce", "cifar10", "--model", "resnet56", "--budget", "paper", "--dry-run")
    assert "resnet56-adversarial: cifar_resnet56_projection from random weights, 200 epochs, 30 trials" in output
    assert ("Time left: about" in output, list(tmp_path.iterdir())) == (True, [])
    assert "vgg16, resnet56" in cli("reproduce", "cifar10", "--model", "alexnet", expect=2)


def test_one_data_set_is_not_published_under_the_name_of_another(cli, tmp_path):
    for split, number in itertools.product(("train", "test"), range(10)):
        write_color_folders(tmp_path / split, 1, [f"class-{number}"])
    assert "as CIFAR-10 does" in cli("reproduce", "tiny-imagenet", "--data", tmp_path, "--dry-run", expect=2)


def test_a_study_resumes_and_sets_its_figures_beside_the_published(tmp_path, monkeypatch):
    recipe = {"epochs": 8, "preprocessing": {"size": 8}}

    def tiny_jobs(*choices, **options):
        changes = {"attacks": ["ccp-fixed", "ccp-variable", "noise", "random-pixel", "fgsm"], "trials": 3}
        return [
            replace(
                job,
                architecture="cifar_resnet20",
                budget=job.budget.model_copy(update=changes),
                recipe=job.recipe.model_copy(update=recipe),
            )
            for job in plan_jobs(*choices, **options)
        ]

    monkeypatch.setattr(reproducing, "plan_jobs", tiny_jobs)
    for split, first_seed in (("train", 0), ("test", 50)):
        write_color_folders(tmp_path / "data" / split, names=["$x$", "<b>", "=1+1"], first_seed=first_seed)
    study_of = {
        "dataset": "cifar10",
        "data": tmp_path / "data",
        "out": (out := tmp_path / "out"),
        "models": ["resnet56"],
    }
    reproduce(**study_of, defenses=["none"])
    undefended = load_report(out / "runs/resnet56-none")
    page = reproduce(**study_of, defenses=["none", "ccp"])
    assert load_report(out / "runs/resnet56-none") == undefended

    def row(number, model, attack):
        rows = csv.DictReader((out / f"tables/table-{number}.csv").read_text().splitlines())
        return next(each for each in rows if (each["Model"], each["Attack"]) == (model, attack))

    before, after = (
        report.attacks["ccp-fixed"].accuracy for report in (undefended, load_report(out / "runs/resnet56-ccp"))
    )
    attacked, defended = row(4, "ResNet-56", "ccp-fixed"), row(8, "ResNet-56", "ccp-fixed")
    assert float(attacked["Change"]) == pytest.approx((before / undefended.clean.accuracy - 1) * 100, abs=0.01)
    assert float(defended["Change"]) == pytest.approx((after / before - 1) * 100, abs=0.01)
    assert float(attacked["Points"]) == pytest.approx((before - undefended.clean.accuracy) * 100, abs=0.01)
    assert float(defended["Points"]) == pytest.approx((after - before) * 100, abs=0.01)
    for each in (attacked, defended):
        assert float(each["Points from"]) < float(each["Points"]) < float(each["Points to"])
    assert [row(4, "ResNet-56", attack)["Strength"] for attack in ("noise", "fgsm")] == ["8/255", "8/255"]
    # As printed in the paper's Tables 4 and 8.
    assert (attacked["Published change"], defended["Published change"]) == ("-14.28", "13.55")
    assert row(18, "ResNet-56", "clean")["Accuracy"] == row(4, "VGG16", "noise")["Accuracy"] == "not run"
    assert r"\shortstack[r]{95\%\strut\\from\strut}" in (out / "tables/table-1.tex").read_text()
    assert page.read_text().count("data:image/png") == len(list((out / "figures").iterdir())) >= 2
    with pytest.raises(InputError, match="seed was 0, now 1"):
        reproduce(**study_of, seed=1)

    recipe["epochs"] = 9  # As after an upgrade: what is finished still opens, and nothing joins it.
    assert reproduce(**study_of, defenses=["none", "ccp"]) == page
    with pytest.raises(InputError, match="epochs was 8, now 9"):
        reproduce(**study_of)


def test_a_subset_of_caltech_without_imagenet_weights_runs_and_says_so(tmp_path, monkeypatch):
    def no_download(name):
        raise InputError(f"{name} could not be downloaded.")

    def short_jobs(*choices, **options):
        changes = {"max_steps": 1, "min_steps": 1, "preprocessing": {"size": 32}}
        return [replace(job, recipe=job.recipe.model_copy(update=changes)) for job in plan_jobs(*choices, **options)]

    monkeypatch.setattr(reproducing, "download_timm", no_download)
    monkeypatch.setattr(reproducing, "plan_jobs", short_jobs)
    data, out = write_color_folders(tmp_path / "data", 10, ["003.backpack", "127.laptop-101"]), tmp_path / "out"
    reproduce("caltech256", data=data, out=out, budget="brief", models=["resnet18"], defenses=["none"])
    assert load_report(out / "runs/resnet18-none").images == 4
    study_text = (out / "study.md").read_text("utf-8")
    assert "(2 of 257 classes, 16 training images), so the figures cannot be compared" in study_text
    assert "ResNet-18 (from scratch)" in study_text
