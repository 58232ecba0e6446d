import os
import sys
from pathlib import Path

import pytest
import torch
from toys import color_model, write_color_folders
from typer.testing import CliRunner

from tintproof.cli import app

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # It would ask PyPI for its latest version when imported.
sys.modules["openvino_telemetry"] = None  # Whichever library imports OpenVINO first, it reports nothing.

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # Threads that share a core slow each other tenfold.
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


@pytest.fixture
def model():
    return color_model()


@pytest.fixture
def colors(tmp_path):
    return write_color_folders(tmp_path / "colors")


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("TINTPROOF_TEST_DATA")):
        pytest.skip("TINTPROOF_TEST_DATA is not set; see CONTRIBUTING.md")
    return Path(folder)


@pytest.fixture
def cli():
    def run(*arguments, expect=0):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments])
        assert result.exit_code == expect, result.output
        return result.output

    return run
