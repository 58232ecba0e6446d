"""Damage, a full disk and excess each get one line, the documented exit code, and lose nothing."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_cli import TOY

from tintproof import audit, load_report
from tintproof.cli import audit as gating

TESTS = Path(__file__).parent
STORED = TESTS / "stored/v1"
RESUME = ["--attack", "ccp-fixed", "--attack", "hue", "--attack", "ccp-worst:draws=3", "--trials", 20, "--resume"]


def the_error(output):
    (line,) = (line for line in output.splitlines() if line.startswith("Error:"))
    assert "Traceback" not in output
    return line


@pytest.mark.parametrize(
    "damage", [lambda content: content[: len(content) // 2], lambda content: b"[]", lambda content: b"{}"]
)
@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("run/report.json", ["gate", "run", "--max-drop", "5%"]),
        ("run/rows.parquet", ["compare", "run", "run"]),
        ("model/tintproof.json", ["audit", "model", "images", "--out", "new"]),
        ("model/shield.safetensors", ["audit", "model", "images", "--out", "new"]),
        ("unfinished-run/.progress/state.json", ["audit", *TOY, "images", "--out", "unfinished-run", *RESUME]),
        ("unfinished-run/.progress/rows-0.parquet", ["audit", *TOY, "images", "--out", "unfinished-run", *RESUME]),
        (
            "unfinished-model/.checkpoints/network.pt",
            ["train", "cifar_resnet20", "images", "--out", "unfinished-model"],
        ),
    ],
)
def test_a_damaged_file_is_named_and_stays(cli, tmp_path, monkeypatch, file, command, damage):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))
    shutil.copytree(STORED.parent / "v4/unfinished-run", "unfinished-run", dirs_exist_ok=True)
    Path(file).write_bytes(content := damage(Path(file).read_bytes()))
    assert Path(file).name in the_error(cli(*command, expect=2))
    assert Path(file).read_bytes() == content


def test_rows_from_another_run_are_refused(cli, model, colors, tmp_path):
    for seed in (0, 1):
        audit(model, colors, tmp_path / str(seed), attacks="ccp-variable", seed=seed)
    for run in (tmp_path / "0", shutil.copytree(STORED / "run", tmp_path / "old")):
        shutil.copy(tmp_path / "1/rows.parquet", run)
        for command in (["compare", run, run], ["gate", run, "--max-drop", "5%"]):
            assert "from another run" in the_error(cli(*command, expect=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--trials", 100_000], "--trials can be at most 1,000"),
        (["--size", 50_000], "--size takes 1 to 4,096"),
        (["--batch-size", 10**9], "--batch-size can be at most"),
        (["--workers", 10_000], "--workers can be at most"),
        (["--attack", "hue:degrees=" + "/".join(str(number / 20) for number in range(3000))], "at most 200 strengths"),
    ],
)
def test_excess_is_refused(cli, colors, tmp_path, options, message):
    line = the_error(cli("audit", *TOY, colors, "--out", tmp_path / "run", *options, expect=2))
    assert (message in line, len(line) < 200) == (True, True)


def test_the_gate_decides_on_a_read_only_run(cli, model, colors, tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.EROFS, "Read-only file system")

    audit(model, colors, run := tmp_path / "run", attacks="exposure:stops=-1")
    cli("gate", run, "--max-drop", "20%", "--summary", tmp_path / "elsewhere.md")
    assert (tmp_path / "elsewhere.md").exists()
    monkeypatch.setattr(gating, "atomic_file", refuse)
    assert "The gate passed." in cli("gate", run, "--max-drop", "20%")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_one_line_and_the_earlier_result_stays(model, colors, tmp_path):
    first = audit(model, colors, tmp_path / "run", attacks="bgr")
    commands = [
        ["audit", *TOY, str(colors), "--out", str(tmp_path / "run"), "--suite", "quick", "--overwrite"],
        ["train", "cifar_resnet20", str(colors), "--out", str(tmp_path / "m"), "--epochs", "1", "--size", "8"],
    ]
    script = f"""
import resource, tintproof.cli
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for command in {commands}:
    print(tintproof.cli.app(command, standalone_mode=False))
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True, cwd=TESTS)
    assert (done.stdout.split(), done.stderr.count("Error: ")) == (["2", "2"], 2), done.stderr
    assert "Traceback" not in done.stderr
    assert load_report(tmp_path / "run") == first
