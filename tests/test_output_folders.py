"""Only what tintproof wrote is ever removed, and a result is never half there."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from toys import SHORT, png, shielded, stored, write_tar

from tintproof import InputError, audit, export, load_data, load_model, load_report, perturb, train
from tintproof.runtime.output_folders import FolderFormat, files_under, finish_interrupted_write

NOTES = FolderFormat("set of notes", "index.json", lambda folder: json.loads((folder / "index.json").read_text()))


def write_notes(folder, text, names):
    with NOTES.writing(folder, overwrite=True) as draft:
        for name in names:
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)
        (draft / "index.json").write_text(json.dumps([*names, "index.json"]))


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return lambda: all((folder / name).read_text() == "mine" for name in names)


def die_at(step, folder):
    """Ends the process, with no clean-up, just before its `step`th change to the file system."""
    left = [step]

    def count(event, arguments):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
            left[0] -= 1
            if left[0] < 0:
                os._exit(1)

    sys.addaudithook(count)
    write_notes(folder, "new", ["a", "deep/c"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process")
def test_after_a_kill_at_any_point_the_old_or_the_new_result_is_whole(tmp_path):
    outcomes = []
    for step in range(100):
        write_notes(folder := tmp_path / str(step), "old", ["a", "deep/b"])
        are_safe = put(folder, "deep/mine")
        (job := multiprocessing.get_context("fork").Process(target=die_at, args=(step, folder))).start()
        job.join()
        finish_interrupted_write(folder)
        found = {name: (folder / name).read_text() for name in NOTES.recorded_files(folder) if name != "index.json"}
        assert found in ({"a": "old", "deep/b": "old"}, {"a": "new", "deep/c": "new"})
        outcomes.append(found["a"])
        write_notes(folder, "next", ["a"])
        assert (files_under(folder), are_safe()) == (["a", "deep/mine", "index.json"], True)
        if job.exitcode == 0:
            break
    assert outcomes == sorted(outcomes, reverse=True)
    assert min(outcomes.count("old"), outcomes.count("new")) > 3


def take_turns(folder):
    for _ in range(60):
        try:
            with NOTES.writing(folder, overwrite=True) as draft:
                (folder.parent / "inside").mkdir()  # Fails if another job is inside too.
                (draft / "index.json").write_text('["index.json"]')
                (folder.parent / "inside").rmdir()
        except InputError:
            continue


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process")
def test_no_two_jobs_are_ever_inside_a_folder(tmp_path):
    write_notes(tmp_path / "out", "", [])
    jobs = [multiprocessing.get_context("fork").Process(target=take_turns, args=(tmp_path / "out",)) for _ in range(4)]
    for job in jobs:
        job.start()
    assert [job.join() or job.exitcode for job in jobs] == [0] * 4


def test_an_edited_record_cannot_remove_files_elsewhere(tmp_path):
    is_safe = put(tmp_path, "elsewhere/a")
    write_notes(tmp_path / "out", "", [])
    (tmp_path / "out/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "out/index.json").write_text(json.dumps(["index.json", "../elsewhere/a", "link/a"]))
    write_notes(tmp_path / "out", "", [])
    assert is_safe()


def test_perturb_keeps_the_users_images_in_its_class_folders(colors, tmp_path):
    perturb(colors, out := tmp_path / "out", limit=3)
    are_safe = put(out, "red/mine.png", "green/mine.png", "blue/mine.png")
    perturb(colors, out, limit=4, overwrite=True)
    assert are_safe()
    taken = next(f"{name}.png" for name in load_data(colors).ids if not (out / f"{name}.png").exists())
    is_safe = put(out, taken)
    with pytest.raises(InputError, match=f"{Path(taken).name} is in the way"):
        perturb(colors, out, overwrite=True)
    assert is_safe()


def test_training_keeps_the_users_files_and_hidden_folders(colors, tmp_path):
    options = {"recipe": SHORT, "preprocessing": {"size": 8}}
    are_safe = put(out := tmp_path / "m", ".checkpoints/epoch-3.pt", ".draft/notes.txt", ".lock")
    train("cifar_resnet20", colors, out, **options)
    are_also_safe = put(out, "model.onnx", "audits/notes.txt", "shield.safetensors")
    train("cifar_resnet20", colors, out, overwrite=True, **options)
    assert (are_safe(), are_also_safe()) == (True, True)
    put(out, ".checkpoints/network.pt")
    with pytest.raises(InputError, match=r"network\.pt is in the way"):
        train("cifar_resnet20", colors, out, overwrite=True, **options)


def test_a_version_1_model_is_replaced_whole(colors, tmp_path):
    out = shutil.copytree(Path(__file__).parent / "stored/v1/model", tmp_path / "m")
    is_safe = put(out, "model.onnx")
    train("cifar_resnet20", colors, out, overwrite=True, recipe=SHORT, preprocessing={"size": 8})
    assert (is_safe(), (out / "shield.safetensors").exists(), load_model(out).front_end) == (True, False, None)


def test_an_audit_replaces_only_its_own_files(model, colors, tmp_path):
    are_safe = put(run := tmp_path / "run", ".progress/notes.txt")
    audit(model, colors, run, attacks="bgr")
    are_also_safe = put(run, "gate.md", "compare.html")
    audit(model, colors, run, attacks="bgr", overwrite=True)
    assert (are_safe(), are_also_safe()) == (True, True)
    for name in ("report.json", ".progress/state.json"):
        is_safe = put(other := tmp_path / name[-10:], name)
        with pytest.raises(InputError, match="is in the way"):
            audit(model, colors, other, attacks="bgr", overwrite=True)
        assert is_safe()


def test_no_output_lands_on_an_input_or_on_a_file_of_the_users(cli, model, colors, tmp_path):
    audit(model, colors, run := tmp_path / "run", attacks="bgr")
    is_safe = put(tmp_path, "page.html", "model.onnx")
    for name in ("report.json", "rows.parquet", "report.html"):
        assert "is an input" in cli("compare", run, run, "--out", run / name, "--overwrite", expect=2)
    assert "in the way" in cli("compare", run, run, "--out", tmp_path / "page.html", "--overwrite", expect=2)
    with pytest.raises(InputError, match="in the way"):
        export(model, tmp_path / "model.onnx", overwrite=True)
    assert (is_safe(), load_report(run).images) == (True, 30)
    for _ in range(2):
        cli("compare", run, run, "--out", tmp_path / "ours.html", "--overwrite")


def test_an_interrupt_while_a_model_is_replaced_loses_neither(model, tmp_path, monkeypatch):
    stored(model, out := tmp_path / "m")
    replace = Path.replace

    def interrupted(path, target):
        if target == out / "tintproof.json":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            stored(shielded(model), out)
    assert not (out / "tintproof.json").exists()
    assert load_model("toys:ChannelMeans", out).front_end is not None


def test_a_killed_run_leaves_no_unpacked_tar(tmp_path):
    archive = write_tar(tmp_path / "a.tar.gz", {"red/0.png": png(0)})
    (tmp_path / "temp").mkdir()
    script = f"""import os, pathlib, tintproof.data.trees as archives
kept = archives.open_archive(pathlib.Path({str(archive)!r}))
os._exit(0)"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path / "temp")}, check=True)
    assert files_under(tmp_path / "temp") == []


def test_the_pixel_cache_is_closed_before_its_folder_is_removed(colors, tmp_path, monkeypatch):
    files, create, remove = [], tempfile.TemporaryFile, shutil.rmtree

    def checked(path, **options):
        assert all(file.closed for file in files)
        remove(path, **options)

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: files.append(create(**options)) or files[-1])
    monkeypatch.setattr(shutil, "rmtree", checked)
    train("cifar_resnet20", colors, tmp_path / "m", recipe=SHORT, preprocessing={"size": 8})
    assert files
