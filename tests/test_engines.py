import subprocess
import sys

import pytest
import timm
import torch
from torch import nn
from toys import COLORS, PLAIN, Gains, read_rows, seeded_network

from tintproof import InputError, audit, harden, load_model
from tintproof.models import engines
from tintproof.models.architectures import build_network
from tintproof.models.engines import Engine, Tuning
from tintproof.runtime.devices import has_native_bfloat16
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
def test_compiling_keeps_the_logits_and_the_original(name):
    with seeded_torch(0, name):
        network, images = (
            (timm.create_model if name.startswith("test") else build_network)(name),
            torch.rand(6, 3, 32, 32),
        )
        for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.weight.uniform_(0.5, 1)
        network(images)
    expected = network.eval()(images)
    engine = Engine(load_model(network, preprocessing=PLAIN | {"size": 32}), 128)
    engine.use(engine.tune([images], 1, "fused"))
    assert torch.allclose(engine.exact(images), expected, atol=1e-4)
    assert torch.equal(network(images), expected)


@pytest.fixture(params=["autocast", "compiled"])
def true_bfloat16(request, monkeypatch):
    if request.param == "autocast":
        monkeypatch.setattr(engines, "traced", lambda model: None)
    elif not has_native_bfloat16(torch.device("cpu")):
        pytest.skip("On this CPU, OpenVINO computes in float32 whatever it is asked for")


@pytest.mark.usefixtures("true_bfloat16")
@torch.no_grad()
def test_close_calls_get_float32s_answer():
    running, expected = Engine(undecided(), 64), undecided()(IMAGES).argmax(1)
    running.use(running.tune(IMAGES[:256].split(64), 100_000, "bfloat16"))
    wrong = int((running._rough(IMAGES).argmax(1) != expected).sum())
    assert torch.equal(running.screened(IMAGES).argmax(1), expected)
    assert 0 < wrong == running.counts["overruled"] < running.counts["rescored"] < len(IMAGES)


@pytest.mark.usefixtures("true_bfloat16")
@torch.no_grad()
def test_a_margin_that_proves_too_narrow_is_widened():
    running = Engine(undecided(), 64)
    running.use(Tuning("bfloat16", 0, close_margin=1e-4))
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
    monkeypatch.setattr(engines, "_SECONDS_WORTH_TUNING", 0)
    model = undecided()
    model.network[1].register_forward_hook(
        lambda module, inputs, output: output.flip(1) if output.sum() > 0 else output
    )
    with pytest.raises(InputError, match="cannot run with --engine fused"):
        audit(model, colors, attacks="bgr", engine="fused")
    chosen, plain = (audit(model, colors, attacks="ccp-fixed", engine=name) for name in ("auto", "plain"))
    assert chosen.attacks["ccp-fixed"].trials == plain.attacks["ccp-fixed"].trials


def test_batches_shrink_when_memory_runs_out(colors, tmp_path):
    results = []
    for room in (1000, 5):
        model = load_model(Gains(room), preprocessing=PLAIN, classes=COLORS)
        report = audit(model, colors, attacks=["ccp-fixed", "mix-search:eps=0.2"])
        tuned = harden(
            model, colors, out=tmp_path / str(room), method="finetune", augment="exposure:stops=1", epochs=2
        ).model
        results.append((report.attacks, tuned.network.gain))
    assert results[0][0] == results[1][0]
    assert torch.allclose(results[0][1], results[1][1])
    assert not torch.equal(results[0][1], torch.ones(3))


@pytest.mark.skipif(sys.platform == "win32", reason="It has no stack for signals.")
def test_signals_still_arrive_after_compiled_networks_are_freed_out_of_order():
    script = """
import faulthandler, signal, torch, tintproof
from tintproof.models.engines import CompiledNetwork, traced
faulthandler.enable()
network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
graph = traced(tintproof.load_model(network, preprocessing={"size": 8, "mean": 0, "std": 1}))
first, second = (CompiledNetwork(graph, "f32", (1, 3, 8, 8)) for _ in range(2))
del first, second
signal.signal(signal.SIGUSR1, lambda *_: print("arrived"))
signal.raise_signal(signal.SIGUSR1)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "arrived"


def test_openvino_is_imported_without_its_telemetry():
    script = "import sys, tintproof.models.engines as c; print(c._openvino().tools.ovc.telemetry_utils.tm.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip().endswith("telemetry_stub")
