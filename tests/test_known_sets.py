"""The paper's three data sets in their own layouts, and sets that are fetched by name."""

import hashlib
import pickle
import threading
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from toys import accuracy, png, write_color_folders, write_parquet, write_tar

from tintproof import InputError, load_data
from tintproof.data.known_sets import DOWNLOADS, Download

PIXELS = np.random.default_rng(0).integers(256, size=(3, 3072), dtype=np.uint8)
RECORDS = np.hstack([np.uint8([[3], [9], [0]]), PIXELS]).tobytes()


def assert_is_the_batch(images):
    assert [images.class_names[label] for label in images.labels] == ["cat", "truck", "airplane"]
    # The format's own description: 1,024 red values, then green, then blue, row by row.
    assert list(images.encoded())[1].getpixel((5, 2)) == tuple(PIXELS[1, 2 * 32 + 5 :: 1024])


def test_cifar_binary(tmp_path):
    names = ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]
    path = write_tar(tmp_path / "c.tar.gz", {f"cifar-10-batches-bin/{name}.bin": RECORDS for name in names})
    assert_is_the_batch(load_data(path))
    assert_is_the_batch(load_data(path, "train").take([3, 7, 14]))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("layout", "CF")
def test_cifar_pickles(tmp_path, protocol, layout):
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    batch = {b"data": np.asarray(PIXELS, order=layout), b"labels": [3, 9, 0], b"batch_label": b"testing"}
    (folder / "test_batch").write_bytes(pickle.dumps(batch, protocol))
    assert_is_the_batch(load_data(tmp_path))


def test_code_in_a_cifar_pickle_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({b"data": Trap()}))
    with pytest.raises(InputError, match="never run"):
        load_data(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_caltech_has_a_stratified_split_and_counts_its_strays(tmp_path):
    root = write_color_folders(tmp_path / "256_ObjectCategories", 10, ["001.ak47", "056.dog", "257.clutter"])
    write_color_folders(root / "056.dog", 1, ["greg"])
    (root / "001.ak47/RENAME2").write_text("a script")
    test, train = load_data(tmp_path), load_data(root, "train")
    assert Counter(test.labels.tolist()) == {0: 2, 1: 2, 2: 2}
    assert sorted([*test.ids, *train.ids]) == load_data(root, "all").ids
    assert (len(train), test.passed_over) == (24, {"not an image file": 1, "in a stray folder": 1})


def test_tiny_imagenet(model, tmp_path):
    files = {"wnids.txt": b"red\nblue\n", "test/images/test_0.JPEG": png(1)}
    files |= {"train/red/images/red_0.JPEG": png(0), "train/red/red_boxes.txt": b""}
    files |= {"val/images/val_10.JPEG": png(0), "val/images/val_9.JPEG": png(2)}
    files["val/val_annotations.txt"] = b"val_9.JPEG\tblue\t0\t0\t8\t8\nval_10.JPEG\tred\t0\t0\t8\t8\n"
    path = write_tar(tmp_path / "tiny.tar", {f"tiny-imagenet-200/{name}": content for name, content in files.items()})
    assert [accuracy(model, path, split=split) for split in (None, "train", "test")] == [1, 1, None]
    assert load_data(path).ids == ["val/images/val_10.JPEG", "val/images/val_9.JPEG"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TINTPROOF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_named_set_is_downloaded_verified_and_cached(server, tmp_path, monkeypatch):
    served = write_tar(tmp_path / "served/c.tar.gz", {"cifar-10-batches-bin/test_batch.bin": RECORDS})
    md5 = hashlib.md5(served.read_bytes()).hexdigest()
    for file, checksum, message in (("c.tar.gz", "0" * 32, f"MD5 {md5}, not 0"), ("gone.tar.gz", md5, "404")):
        monkeypatch.setitem(DOWNLOADS, "cifar10", Download(f"{server}/{file}", checksum))
        with pytest.raises(InputError, match=message):
            load_data("cifar10")
        assert not list((tmp_path / "cache").glob("*.gz*"))

    monkeypatch.setitem(DOWNLOADS, "cifar10", Download(f"{server}/c.tar.gz", md5))
    assert_is_the_batch(load_data("cifar10"))
    served.unlink()
    assert_is_the_batch(load_data("cifar10"))


def test_a_hub_set_downloads_only_its_split(model, tmp_path, monkeypatch):
    names, fetched = ["README.md", "text/test-00000-of-00001.parquet", "text/train-00000-of-00001.parquet"], []
    write_parquet(tmp_path / names[1], [0, 1, 2])
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, **__: fetched.append(name) or tmp_path / name
    )
    assert (accuracy(model, "someone/colors"), fetched) == (1, [names[1]])


def test_the_real_tiny_imagenet_zip_is_listed_whole(real_data):
    sets = [load_data(real_data / "tiny-imagenet-200-subset.zip", split) for split in ("train", "val", "test")]
    assert [(len(each), len(each.present_classes)) for each in sets] == [(20_000, 200), (10_000, 200), (20, 0)]
