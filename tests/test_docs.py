"""The docs say what the product does: their commands run, and their links and names exist."""

import re
import shlex
from pathlib import Path

import pytest
from safetensors.torch import save_file
from toys import Lamp, write_lamp_folders
from typer.main import get_command

import tintproof
from tintproof.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tintproof ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for name, *arguments in commands(page):
        get_command(app).commands[name].make_context(name, arguments)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/python.md").read_text("utf-8")
    assert [name for name in tintproof.__all__ if not re.search(rf"`{name}[`(]", reference)] == []


def test_the_walkthrough_runs_as_it_is_written(cli, tmp_path, monkeypatch):
    """A toy stands in for the network and the photos."""
    monkeypatch.chdir(tmp_path)
    for seed, split in enumerate(("train", "test")):
        write_lamp_folders(tmp_path / "cells" / split, 100, seed)
    save_file(Lamp().state_dict(), "model.safetensors")
    Path("model.toml").write_text('size = 8\nmean = 0\nstd = 1\nclasses = ["dim", "bright"]')
    page = ROOT / "docs/walkthrough.md"

    for command in commands(page):
        line = shlex.join(command).replace("nets.py:build", "toys:Lamp")
        brief = ["--method", "shield"] if command[0] == "harden" else []
        cli(*shlex.split(line), *brief, expect=1 if command[:2] == ["gate", "runs/before"] else 0)
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    assert names["report"].verdict.outcome == "breaks"
    assert tintproof.load_report("runs/after").verdict.outcome == "holds"
    assert tintproof.load_model("fixed.onnx").is_hardened
