"""Makes a multi-label model and its data as a user might: a ResNet-18 that tags the grocery photos.

    python benchmarks/tagger.py DATA FOLDER

Each photo's tags follow from its product. The network is fine-tuned in plain PyTorch, with no color augmentation.
"""

import argparse
import csv
import zipfile
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.data import create_transform
from torch.nn import functional as F

GROUPS = {
    "fruit": ("Avocado", "Banana", "Granny-Smith", "Kiwi", "Lemon", "Lime", "Orange"),
    "vegetable": ("Green-Bell-Pepper", "Red-Bell-Pepper", "Regular-Tomato"),
    "citrus": ("Lemon", "Lime", "Orange"),
    "pepper": ("Green-Bell-Pepper", "Red-Bell-Pepper"),
}
TAGS = [*GROUPS, *GROUPS["fruit"], *GROUPS["vegetable"]]
SIZE, EPOCHS, BATCH_SIZE = 128, 10, 32


def tags_of(photo: Path) -> list[str]:
    product = photo.parent.name
    return [product, *(group for group, products in GROUPS.items() if product in products)]


def write_photos(data: Path, folder: Path) -> Path:
    """With a table of their tags."""
    with zipfile.ZipFile(data / "groceries/photos.zip") as archive:
        archive.extractall(folder)
    with (folder / "tags.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "split", "tags"])
        for photo in sorted(folder.glob("*/*/*.jpg")):
            table.writerow([photo.relative_to(folder), photo.parent.parent.name, ";".join(tags_of(photo))])
    return folder / "tags.csv"


def train(photos: list[Path], folder: Path) -> Path:
    torch.manual_seed(0)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(TAGS))
    transform = create_transform(SIZE, is_training=True, scale=(0.5, 1), color_jitter=None)
    pictures = [Image.open(photo).convert("RGB") for photo in photos]
    marks = torch.tensor([[float(tag in tags_of(photo)) for tag in TAGS] for photo in photos])
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(photos)).split(BATCH_SIZE):
            images = torch.stack([transform(pictures[row]) for row in rows])
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(network(images), marks[rows]).backward()
            optimizer.step()
        schedule.step()
    network.pretrained_cfg |= {"input_size": (3, SIZE, SIZE), "test_input_size": (3, SIZE, SIZE), "crop_pct": 1.0}
    timm.models.save_for_hf(network, folder, {"label_names": TAGS}, safe_serialization=True)
    return folder


def make_tagger(data: Path, folder: Path) -> tuple[Path, Path]:
    """The model's folder and the table."""
    table = write_photos(data, folder / "photos")
    return train(sorted(table.parent.glob("train/*/*.jpg")), folder / "model"), table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    print(*make_tagger(arguments.data, arguments.folder))
