"""What `harden`, and an augmentation in a plain training loop, gain under real changes of light, camera and stain.

    python benchmarks/real_light.py DATA [--ways given plain jitter light harden] [--seeds 3]

DATA is laid out as CONTRIBUTING.md describes. Each way trains on from the given weights, on the home photos alone.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from subjects import REAL_SHIFTS, real_light_model
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

import tintproof
from tintproof.data.batches import stream_pixels

STEPS, BATCH_SIZE, LEARNING_RATE = 400, 32, 1e-3
WAYS: dict[str, Callable[[], Callable[[Tensor], Tensor]]] = {
    "plain": v2.Identity,
    "jitter": lambda: v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "light": tintproof.RandomLight,
}


def labeled_pixels(model: tintproof.Classifier, path: Path, split: str | None) -> tuple[Tensor, Tensor]:
    images = tintproof.load_data(path, split)
    labels = [model.classes.index(images.class_names[label]) for label in images.labels]
    return torch.stack(list(stream_pixels(images, model.preprocessing.geometry(), None))), torch.tensor(labels)


def train(model: tintproof.Classifier, pixels: Tensor, labels: Tensor, augment: Callable[[Tensor], Tensor]) -> None:
    optimizer = torch.optim.AdamW(model.train().requires_grad_().parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=STEPS)
    for rows in torch.randint(len(pixels), (STEPS, BATCH_SIZE)):
        batch = torch.stack([augment(image) for image in pixels[rows]])
        optimizer.zero_grad()
        F.cross_entropy(model(batch / 255), labels[rows]).backward()
        optimizer.step()
        schedule.step()


def hardened(model: tintproof.Classifier, images: Path, seed: int) -> tintproof.Classifier:
    """A refusal leaves the user with the model as given, and is scored as that."""
    with TemporaryDirectory() as folder:
        try:
            return tintproof.harden(model, images, out=folder, seed=seed).model
        except tintproof.NoSafeModel as refusal:
            print(f"Refused: {refusal}")
            return model


def accuracies(folder: Path, way: str, seed: int) -> list[float]:
    """At home, and then under each shift."""
    torch.manual_seed(seed)
    model = real_light_model(folder).working_copy(torch.device("cpu"))
    if way == "harden":
        model = hardened(model, folder / "home.zip", seed)
    elif way != "given":
        train(model, *labeled_pixels(model, folder / "home.zip", "train"), WAYS[way]())
    sets = [(folder / "home.zip", "test"), *((folder / f"{name}.zip", None) for name in REAL_SHIFTS[folder.name])]
    tests = [labeled_pixels(model, *each) for each in sets]
    with torch.no_grad():
        return [
            100 * float((model.eval()(pixels / 255).argmax(1) == labels).float().mean()) for pixels, labels in tests
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--ways", nargs="+", default=["given", *WAYS, "harden"])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    columns = [f"{name}, {shift}" for name, shifts in REAL_SHIFTS.items() for shift in shifts]
    print("| Way |", " | ".join(columns), "| Mean | At home |\n" + "|---" * (3 + len(columns)) + "|")
    for way in args.ways:
        seeds, at_home, shifted = range(1 if way == "given" else args.seeds), [], []
        for name in REAL_SHIFTS:
            home, *others = np.mean([accuracies(args.data / "real-light" / name, way, seed) for seed in seeds], axis=0)
            at_home.append(f"{home:.1f}")
            shifted += others
        cells = " | ".join(f"{each:.1f}" for each in (*shifted, np.mean(shifted)))
        print(f"| {way} | {cells} | {', '.join(at_home)} |", flush=True)


if __name__ == "__main__":
    main()
