import json
import os
import shlex
import subprocess
import sys

import pytest
import torch
from toys import write_color_folders

import tintproof
from tintproof.attacks import ATTACKS, parse_attack
from tintproof.models.architectures import build_network

TOY = ["toys:ChannelMeans", "--size", "8", "--mean", "0", "--std", "1", "--classes", "red,green,blue"]


def test_help_loads_nothing_heavy():
    """The reason that it answers at once. benchmarks/startup.py times it."""
    script = "import sys, tintproof.cli; print({'torch', 'scipy', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_every_public_name_resolves():
    assert [getattr(tintproof, name).__name__ for name in tintproof.__all__] == tintproof.__all__


def test_audit_compare_and_perturb(cli, colors, tmp_path):
    output = cli("audit", *TOY, colors, "--out", tmp_path / "a", "--attack", "ccp-fixed:scale=1", "--bias", 30)
    assert "Preprocessing: 8x8 (bilinear, center crop of 100%), RGB in 0..1, mean (0, 0, 0), std (1, 1, 1)" in output
    assert output.startswith("Undecided: nothing that light or cameras do was tested.")
    assert tintproof.load_report(tmp_path / "a").attacks["ccp-fixed:scale=1"].settings["bias"] == 30
    assert "no clear difference" in cli("compare", tmp_path / "a", tmp_path / "a/report.json")
    assert (tmp_path / "a/compare.html").exists()
    cli("perturb", colors, tmp_path / "p", "--attack", "bgr", "--limit", 4)
    assert len(list((tmp_path / "p").rglob("*.png"))) == 4


def test_the_gate_decides_the_exit_code(cli, colors, tmp_path):
    audit = ["audit", *TOY, colors, "--out", tmp_path / "run", "--attack", "identity", "--attack", "bgr"]
    assert "The gate failed 1 of 2 checks." in cli(*audit, "--max-drop", 20, expect=1)
    assert "| bgr | drop | 66.7 |" in (tmp_path / "run/gate.md").read_text("utf-8")
    assert "The gate passed." in cli("gate", tmp_path / "run", "--max-drop", "identity=20%")
    assert "images would" in cli("gate", tmp_path / "run", "--max-drop", "identity=0.02", expect=3)
    assert "no limit" in cli("gate", tmp_path / "run", expect=2)


def test_attacks_lists_text_that_can_be_typed_back(cli):
    lines = [line.strip() for line in cli("attacks").splitlines()]
    assert all(f"{name} ({attack.kind})" in lines for name, attack in ATTACKS.items())
    typed = [line for line in lines if "=" in line]
    assert len(typed) > 10
    assert all(parse_attack(line) == parse_attack(line.partition(":")[0]) for line in typed)


def test_train_harden_and_audit_the_folder(cli, colors, tmp_path):
    cli("train", "cifar_resnet20", colors, "--out", tmp_path / "m", "--epochs", 1, "--size", 8)
    assert "your photos" in cli("harden", tmp_path / "m", "--out", tmp_path / "h", expect=2)
    brief = ["--method", "shield", "--epochs", 1, "--max-clean-drop", "40%"]
    output = cli("harden", tmp_path / "m", colors, *brief, "--out", tmp_path / "h")
    suggested = shlex.split(output.splitlines()[-1])[1:-1]
    cli(*suggested, tmp_path / "run", "--attack", "bgr", expect=1)  # One epoch is no model.
    assert tintproof.load_report(tmp_path / "run").provenance.model.shield


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("audit TOY missing", "missing does not exist"),
        ("audit TOY empty", "empty holds no images"),
        ("audit TOY damaged", f"red{os.sep}cut.png is damaged"),
        ("audit TOY broken.parquet", "broken.parquet is not readable parquet"),
        ("audit TOY animals", "no class 'cat'"),
        ("audit TOY colors --limit 0", "--limit must be at least 1"),
        ("audit TOY colors --trials 0", "--trials must be at least 1"),
        ("audit TOY colors --workers -1", "--workers must be at least 0"),
        ("audit TOY colors --device tpu", "--device tpu"),
        ("audit TOY colors --label-map red", "DATA_NAME=MODEL_NAME"),
        ("audit TOY colors --std 0", "std"),
        ("audit TOY colors --suite all", "quick, camera, standard, paper, full"),
        ("audit TOY colors --max-drop grey=5%", "--max-drop names 'grey'"),
        ("audit TOY colors/red --min-accuracy 80%", "needs labeled images"),
        ("audit TOY colors --baseline empty", "not a finished run"),
        ("audit resnet18.a1_in1 colors", "resnet18.a1_in1k"),
        ("audit resnt18.a1_in1k colors", "Did you mean 'resnet18.a1_in1k'"),
        ("audit cifar_resnet56 colors", "--weights"),
        ("audit cifar_resnet56 colors --weights none.pt", "none.pt does not exist"),
        ("audit cifar_resnet56 colors --weights broken.parquet", "broken.parquet is"),
        ("audit cifar_resnet56 colors --weights resnet20.pt", "resnet20.pt does not fit"),
        ("audit resnet20.pt colors", "pass it as --weights"),
        ("audit empty colors", "not a model folder"),
        ("audit nowhere:build colors", "No module named 'nowhere'"),
        ("train resnet0 colors", "not an architecture"),
        ("train cifar_resnet20 colors/red", "two classes"),
        ("harden TOY colors --method finetune", "no weights with gradients"),
        ("compare colors colors", "not a finished run"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(cli, colors, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.parquet").write_text("text")
    write_color_folders(tmp_path / "animals", 1, ["red", "cat"])
    damaged = write_color_folders(tmp_path / "damaged", 1)
    (damaged / "red/cut.png").write_bytes((colors / "red/0.png").read_bytes()[:100])
    torch.save(build_network("cifar_resnet20").state_dict(), "resnet20.pt")

    output = cli(*command.replace("TOY", " ".join(TOY)).split(), "--out", "out", expect=2)
    (error,) = (line for line in output.splitlines() if line.startswith("Error:"))
    assert message in error
    assert "Traceback" not in output
    assert not (tmp_path / "out").exists()


def test_no_network_for_a_download(colors, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "tintproof", "audit", "resnet18.a1_in1k", colors, "--out", tmp_path / "run"]
    result = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert "could not be downloaded" in message


def test_a_crash_never_exits_with_1(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tintproof, "compare", lambda *runs: 1 / 0)
    assert "ZeroDivisionError" in cli("compare", tmp_path, tmp_path, expect=70)


def test_resnet56_on_cifar10_gives_the_reference_values(cli, real_data, tmp_path):
    weights = real_data / "weights/resnet56-4bfd9763.th"
    attacks = [f"--attack={name}" for name in ("ccp-variable", "ccp-fixed")]
    cli("audit", "cifar_resnet56", real_data / "cifar10", "--weights", weights, "--out", tmp_path, *attacks)
    report = json.loads((tmp_path / "report.json").read_text())
    accuracy = {key: result["accuracy"] * 100 for key, result in report["attacks"].items()}
    assert (report["images"], report["clean"]["accuracy"] * 100) == (10_000, pytest.approx(93.39, abs=0.03))
    assert accuracy["ccp-variable"] == pytest.approx(81.3, abs=1)
    assert accuracy["ccp-fixed"] == pytest.approx(81.3, abs=1)
    assert report["attacks"]["ccp-fixed"]["spread"]["between_matrices"] * 100 == pytest.approx(5.3, abs=1.5)
