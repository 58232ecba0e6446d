"""Other devices and systems, as far as this machine can stand in for them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from toys import COLORS, PLAIN, ChannelMeans, write_color_folders

from tintproof import audit, load_model
from tintproof.runtime import ranks
from tintproof.runtime.devices import full_precision

TESTS = Path(__file__).parent


@pytest.mark.skipif(torch.__version__ < "2.13", reason="The second device is built on newer parts of torch")
def test_every_job_runs_on_a_second_device_without_float64(colors, tmp_path):
    done = subprocess.run([sys.executable, TESTS / "device_job.py", colors, tmp_path], capture_output=True, text=True)
    assert done.stdout.split() == ["audit", "harden", "train"], done.stderr


def test_a_model_may_read_the_older_tf32_flags_and_the_callers_come_back():
    torch.set_float32_matmul_precision("medium")
    try:
        with full_precision(torch.device("cpu")):
            assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (False, False)
            assert torch.__version__ < "2.9" or torch.backends.mkldnn.matmul.fp32_precision == "ieee"
        assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("medium", True)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_backward_pass_that_fails_is_named(colors):
    class Overwriting(ChannelMeans):
        def forward(self, images):
            return super().forward(images).exp().mul_(2)

    report = audit(load_model(Overwriting(), preprocessing=PLAIN, classes=COLORS), colors, attacks="mix-search")
    (finding,) = report.findings
    assert (finding.code, "inplace operation" in finding.message) == ("failed-gradients", True)


def test_a_console_that_lacks_a_character_still_gets_the_result(tmp_path):
    names = ["金魚", "é", "≤"]
    model = load_model(ChannelMeans(), preprocessing=PLAIN, classes=names)
    model.name = "金魚"
    audit(model, write_color_folders(tmp_path / "data", 20, names), tmp_path / "run", attacks="hue:degrees=120")
    for command, code in ((["gate", "run", "--max-drop", "5%"], 1), (["compare", "run", "run"], 0)):
        environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
        done = subprocess.run(
            [sys.executable, "-m", "tintproof", *command], cwd=tmp_path, env=environment, capture_output=True
        )
        assert (done.returncode, done.stderr) == (code, b"")


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_a_gpu_without_nccl_uses_gloo(monkeypatch, has_nccl, backend):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(ranks.dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(ranks.dist, "init_process_group", (asked := []).append)
    ranks._start_group.__wrapped__()
    assert asked == [backend]
