"""Real torchrun jobs on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ranked_job
from toys import read_rows, write_color_folders

from tintproof import audit, load_model, load_report

TESTS = Path(__file__).parent


def torchrun(*arguments, port, ranks=3, node=0, nodes=1):
    place = ["--nnodes", nodes, "--node-rank", node, "--master-addr", "127.0.0.1", "--master-port", port]
    command = [sys.executable, "-m", "torch.distributed.run", *place, "--nproc-per-node", ranks, *arguments]
    environment = os.environ | {"PYTHONPATH": str(TESTS), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        list(map(str, command)), env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def finish(process, succeeds=True):
    output, _ = process.communicate(timeout=300)
    assert (process.returncode == 0) == succeeds, output
    return output


def figures(run):
    return load_report(run).model_dump(exclude={"provenance": True, "verdict": {"command", "next_step"}}), read_rows(
        run
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    write_color_folders(root / "data")
    launch(root, "everything", "whole")
    return root


def launch(root, job, out, succeeds=True):
    finish(torchrun(ranked_job.__file__, job, root / "data", root / out, port=free_port()), succeeds)


@pytest.mark.parametrize(("name", "limit"), [("audit", None), ("two-images", 2)])
def test_three_ranks_give_what_one_gives(root, tmp_path, name, limit):
    ranked_job.audit(root / "data", tmp_path, limit=limit)
    assert figures(root / "whole" / name) == figures(tmp_path)
    assert load_report(root / "whole" / name).provenance.settings.ranks == 3


def test_all_ranks_end_training_with_the_stored_model(root):
    returned = [(root / f"whole/rank-{rank}.txt").read_text() for rank in range(3)]
    assert returned == [load_model(root / "whole/trained").fingerprint()] * 3


def test_ranks_that_share_a_batch_take_the_step_that_one_would(root, tmp_path):
    shared = load_model("toys:Gains", root / "whole/hardened").network.gain
    assert shared.tolist() == pytest.approx(ranked_job.harden(root / "data", tmp_path).network.gain.tolist(), abs=1e-5)
    assert (shared - 1).abs().min() > 1e-4
    assert load_report(root / "whole/hardened/audits/after").images == 6


def test_a_rank_that_dies_fails_the_job_and_the_job_resumes(root):
    launch(root, "die-auditing", "broken", succeeds=False)
    launch(root, "die-training", "broken", succeeds=False)
    assert not list(root.glob("broken/*/[!.]*"))
    assert all((root / "broken" / saved).exists() for saved in ("audit/.progress", "trained/.checkpoints"))
    launch(root, "everything", "broken")
    assert figures(root / "broken/audit") == figures(root / "whole/audit")
    assert load_model(root / "broken/trained").fingerprint() == load_model(root / "whole/trained").fingerprint()


def test_two_nodes_from_the_command_line_with_no_shared_output(model, colors, tmp_path):
    toy = ["toys:ChannelMeans", "--size", 8, "--mean", 0, "--std", 1, "--classes", "red,green,blue"]
    command, port = ["-m", "tintproof", "audit", *toy, colors, "--suite", "quick", "--batch-size", 1], free_port()
    nodes = [
        torchrun(*command, "--out", tmp_path / str(node), port=port, ranks=1, node=node, nodes=2) for node in (0, 1)
    ]
    assert ["Report:" in finish(node) for node in nodes] == [True, False]
    audit(model, colors, tmp_path / "alone", suite="quick")
    assert figures(tmp_path / "0") == figures(tmp_path / "alone")
    assert not (tmp_path / "1").exists()
