import pytest
import timm
import torch
from torch import nn
from toys import COLORS, PLAIN, Gains, read_rows, seeded_network

from tintproof import InputError, audit, harden, load_model
from tintproof.auditing import engine
from tintproof.auditing.engine import tune
from tintproof.auditing.judge import Judge
from tintproof.models.architectures import build_network
from tintproof.models.fusion import fused
from tintproof.runtime.randomness import seeded_torch

IMAGES = torch.rand(2000, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def undecided():
    """Its three classes are about equally likely on noise, so that close calls abound."""
    network = seeded_network()
    with torch.no_grad():
        network[-1].bias -= network(IMAGES).mean(0)
    return load_model(network.requires_grad_(False), preprocessing=PLAIN, classes=COLORS)


@pytest.mark.parametrize("name", ["cifar_resnet20", "cifar_quicknet", "test_resnet", "test_efficientnet"])
@torch.no_grad()
def test_fusing_keeps_the_logits_and_the_original(name):
    with seeded_torch(0, name):
        network, images = (
            (timm.create_model if name.startswith("test") else build_network)(name),
            torch.rand(6, 3, 32, 32),
        )
        for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.weight.uniform_(0.5, 1)
        network(images)
    expected = network.eval()(images)
    assert torch.allclose(fused(network, images[:2], torch.float32)(images), expected, atol=1e-4)
    assert torch.equal(network(images), expected)


@torch.no_grad()
def test_close_calls_get_float32s_answer():
    judge = Judge(model := undecided(), 64)
    tuning = tune(model, judge.build_engine, IMAGES[:256].split(64), 100_000, "bfloat16")
    running, expected = judge.build_engine("bfloat16", tuning.close_margin), model(IMAGES).argmax(1)
    wrong = int((running.rough(IMAGES).argmax(1) != expected).sum())
    assert torch.equal(running.screened(IMAGES).argmax(1), expected)
    assert 0 < wrong == running.counts["overruled"] < running.counts["rescored"] < len(IMAGES)


@torch.no_grad()
def test_a_margin_that_proves_too_narrow_is_widened():
    running = Judge(undecided(), 64).build_engine("bfloat16", close_margin=1e-4)
    running.screened(IMAGES)
    assert running.close_margin > 1e-4


def test_every_engine_gives_the_same_predictions_and_is_recorded(colors, tmp_path):
    predictions = []
    for name in ("plain", "fused", "bfloat16"):
        report = audit(
            undecided(), colors, tmp_path / name, attacks=["ccp-fixed", "ccp-worst", "mix-search"], engine=name
        )
        assert (report.provenance.engine.name, report.provenance.engine.screened > 0) == (name, name == "bfloat16")
        predictions.append([(row["prediction"], row["queries"]) for row in read_rows(tmp_path / name)])
    assert predictions[0] == predictions[1] == predictions[2]


def test_a_short_job_is_not_tuned(colors):
    assert audit(undecided(), colors, attacks="bgr").provenance.engine.name == "plain"


def test_a_network_that_tracing_would_change_is_run_as_it_is(colors, monkeypatch):
    monkeypatch.setattr(engine, "_SECONDS_WORTH_TUNING", 0)
    model = undecided()
    model.network[1].register_forward_hook(lambda module, inputs, output: output.flip(1))
    with pytest.raises(InputError, match="cannot run with --engine fused"):
        audit(model, colors, attacks="bgr", engine="fused")
    chosen, plain = (audit(model, colors, attacks="ccp-fixed", engine=name) for name in ("auto", "plain"))
    assert chosen.attacks["ccp-fixed"].trials == plain.attacks["ccp-fixed"].trials


def test_batches_shrink_when_memory_runs_out(colors, tmp_path):
    results = []
    for room in (1000, 5):
        model = load_model(Gains(room), preprocessing=PLAIN, classes=COLORS)
        report = audit(model, colors, attacks=["ccp-fixed", "mix-search:eps=0.2"])
        tuned = harden(model, colors, out=tmp_path / str(room), method="finetune", attacks="bgr").model
        results.append((report.attacks, tuned.network.gain))
    assert results[0][0] == results[1][0]
    assert torch.allclose(results[0][1], results[1][1])
    assert not torch.equal(results[0][1], torch.ones(3))


class Reusing(nn.Module):
    """Needs its shortcut again after the sum."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(3))

    def forward(self, images):
        shortcut = self.convs[0](images)
        return (self.convs[2](self.convs[1](shortcut)) + shortcut).relu() * shortcut


@torch.no_grad()
def test_a_shortcut_that_is_needed_again_is_not_overwritten():
    network = Reusing().eval()
    assert torch.allclose(fused(network, IMAGES[:2], torch.float32)(IMAGES[:9]), network(IMAGES[:9]), atol=1e-5)
