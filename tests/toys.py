"""A model and data whose right answers can be worked out by hand."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn

import tintproof
from tintproof.models.front_ends import shipped_shield
from tintproof.models.store import MODEL_FOLDER, write_model
from tintproof.runtime.randomness import seeded_torch

COLORS = ("red", "green", "blue")
PLAIN = {"size": 8, "mean": 0, "std": 1}
SHORT = {"epochs": 1, "batch_size": 16}


class ChannelMeans(nn.Module):
    """Its logits are the channel means, so it names an image's strongest channel."""

    def forward(self, images):
        return images.mean((2, 3))


class Gains(ChannelMeans):
    """Three weights and no batch norm, on a device with room for so many images."""

    def __init__(self, room=1000):
        super().__init__()
        self.room, self.gain = room, nn.Parameter(torch.ones(3))

    def forward(self, images):
        if len(images) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(images) * self.gain


class Lamp(nn.Module):
    """Tells dim from bright by the middle of an image. Its frame is always the same gray, and shows the exposure."""

    def __init__(self):
        super().__init__()
        self.threshold = nn.Parameter(torch.tensor(4.5))

    def forward(self, images):
        evidence = 10 * images[..., 2:-2, 2:-2].mean((1, 2, 3)) - self.threshold
        return torch.stack([-evidence, evidence], 1)


class ShyOfBlue(ChannelMeans):
    """Right in good light. In the dark its bias outweighs the little blue that is left."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.tensor([0, 0, -3.5]))

    def forward(self, images):
        return 10 * super().forward(images) + self.bias


def lamp_model():
    return tintproof.load_model(Lamp(), preprocessing=PLAIN, classes="dim,bright")


def write_lamp_folders(root, per_class, seed=0):
    random = np.random.default_rng(seed)
    for name, level in (("dim", 85), ("bright", 145)):
        (root / name).mkdir(parents=True)
        for number in range(per_class):
            pixels = np.full((8, 8, 3), 110)
            pixels[2:-2, 2:-2] = level
            pixels += random.integers(-25, 26, (8, 8, 1)) + np.array([6, 0, -6])
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root


def shielded(model):
    twin = model.working_copy(torch.device("cpu"))
    twin.front_end = shipped_shield()
    return twin


def stored(model, folder):
    with MODEL_FOLDER.writing(folder, overwrite=True) as draft:
        write_model(model, draft, {})
    return folder


def color_model():
    return tintproof.load_model(ChannelMeans(), preprocessing=PLAIN, classes=COLORS)


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(8, 3),
    )


def seeded_network():
    """The same weights in every process, with batch norm's statistics away from their start."""
    with seeded_torch(0, "toy"):
        network = small_network()
        network(torch.rand(8, 3, 8, 8))
    return network.eval()


def accuracy(model, data, **options):
    return tintproof.audit(model, data, attacks="identity", **options).clean.accuracy


def tinted(channel, seed, size=8):
    """Noise in which one channel is clearly the strongest."""
    pixels = np.random.default_rng([channel, seed]).integers(20, 100, (size, size, 3), dtype=np.uint8)
    pixels[..., channel] += 120
    return Image.fromarray(pixels)


def write_color_folders(root, per_class=10, names=COLORS, size=8, first_seed=0):
    for channel, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for number in range(per_class):
            tinted(channel, first_seed + number, size).save(root / name / f"{number}.png")
    return root


def png(channel, seed=0):
    tinted(channel, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def write_parquet(path, channels, labels=None, names=COLORS, first_seed=0):
    files = [{"bytes": png(channel, first_seed + number), "path": None} for number, channel in enumerate(channels)]
    features = {"img": {"_type": "Image"}, "label": {"names": list(names), "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"img": files, "label": list(channels if labels is None else labels)}, metadata=metadata)
    pq.write_table(table, path, row_group_size=4)
    return path


def read_rows(run):
    order = [(column, "ascending") for column in ("attack", "trial", "image_id")]
    return pq.read_table(run / "rows.parquet").sort_by(order).to_pylist()
