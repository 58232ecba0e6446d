"""An audit beside the loop that one would write by hand. Each side has its own process, and start-up counts.

    python benchmarks/speed.py DATA [cifar] [photos] [precision]

`precision` scales the time of `cifar`'s plain loop to the paper's 61 passes, unless --all-passes runs them.
"""

import argparse
import io
import time
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from sides import Timed, in_fresh_process

TRIALS, PAPER_PASSES = 10, 61
PHOTO_MODEL = "resnet18.a1_in1k"


def audited(data: Path, photos: bool, run: Path, options: dict) -> float:
    """Return the share of the audit's own time that it spends outside the model."""
    from subjects import resnet56

    import tintproof
    from tintproof.models.engines import Engine

    in_model, untimed = [0.0], Engine.screened

    def timed(*arguments: object) -> torch.Tensor:
        started = time.perf_counter()
        logits = untimed(*arguments)
        in_model[0] += time.perf_counter() - started
        return logits

    Engine.screened = timed
    model = tintproof.load_model(PHOTO_MODEL) if photos else resnet56(data)
    report = tintproof.audit(model, data / ("imagenet-photos" if photos else "cifar10"), run, **options)
    print(f"{report.images:,} images, {report.provenance.engine!r}")
    return 1 - in_model[0] / report.provenance.seconds


def attacked_rows(run: Path) -> tuple[np.ndarray, np.ndarray]:
    """The audit's matrices and predictions by trial and image, so that the plain loop does the very same work."""
    rows = pq.read_table(run / "rows.parquet", filters=[("attack", "!=", "clean")]).to_pylist()
    rows.sort(key=lambda row: (row["trial"], _position(row["image_id"])))
    matrices, predictions = (np.array([row[column] for row in rows]) for column in ("parameters", "prediction"))
    return matrices.astype(np.float32).reshape(TRIALS, -1, 3, 3), predictions.reshape(TRIALS, -1)


def _position(image_id: str) -> int | str:
    return int(image_id.removeprefix("test/")) if image_id.startswith("test/") else image_id


def predict(network: torch.nn.Module, images: torch.Tensor, matrices: np.ndarray) -> torch.Tensor:
    mixed = torch.einsum("nij,njhw->nihw", torch.from_numpy(matrices), images) * 2 / 3
    mixed = (mixed.clamp(0, 1) * 255).round() / 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return network((mixed - mean) / std).argmax(1)


@torch.inference_mode()
def plain_cifar(data: Path, matrices: np.ndarray) -> np.ndarray:
    from subjects import resnet56

    network = resnet56(data).network
    # Our ResNet turns its input channels-last, which the published code does not.
    network.conv1.register_forward_pre_hook(lambda module, inputs: inputs[0].contiguous())
    (file,) = (data / "cifar10").rglob("test*.parquet")
    files = pq.read_table(file)["img"].to_pylist()
    images = (
        torch.from_numpy(np.stack([Image.open(io.BytesIO(each["bytes"])) for each in files])).permute(0, 3, 1, 2) / 255
    )
    batches = [slice(start, start + 128) for start in range(0, len(images), 128)]
    return np.stack(
        [torch.cat([predict(network, images[rows], trial[rows]) for rows in batches]) for trial in matrices]
    )


@torch.inference_mode()
def plain_photos(data: Path, matrices: np.ndarray) -> np.ndarray:
    import timm
    from torchvision.datasets import ImageFolder

    network = timm.create_model(PHOTO_MODEL, pretrained=True).eval()
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(network) | {"mean": (0,) * 3, "std": (1,) * 3}
    )
    loader = torch.utils.data.DataLoader(ImageFolder(data / "imagenet-photos", transform), batch_size=32)
    return np.stack(
        [
            torch.cat(
                [predict(network, images, trial[32 * at : 32 * at + 32]) for at, (images, _) in enumerate(loader)]
            )
            for trial in matrices
        ]
    )


@cache
def side_by_side(data: Path, photos: bool) -> Timed:
    with TemporaryDirectory() as folder:
        ours = in_fresh_process(audited, data, photos, Path(folder), {"attacks": "ccp-variable", "trials": TRIALS})
        matrices, predictions = attacked_rows(Path(folder))
    plain = in_fresh_process(plain_photos if photos else plain_cifar, data, matrices)
    print(
        f"{PHOTO_MODEL if photos else 'ResNet-56'}: plain loop {plain.seconds:.0f} s, audit {ours.seconds:.0f} s, "
        f"{plain.seconds / ours.seconds:.1f} times faster. {(plain.result != predictions).sum()} of "
        f"{predictions.size:,} predictions differ. Outside the model: {ours.result:.1%}.",
        flush=True,
    )
    return plain


def precision(data: Path, all_passes: bool) -> None:
    if all_passes:
        matrices = np.random.default_rng(0).random((PAPER_PASSES, 10_000, 3, 3), np.float32)
        protocol = in_fresh_process(plain_cifar, data, matrices).seconds
    else:
        protocol = side_by_side(data, False).seconds * PAPER_PASSES / TRIALS
    with TemporaryDirectory() as folder:
        ours = in_fresh_process(audited, data, False, Path(folder), {"attacks": "ccp-fixed", "precision_target": "1%"})
        import tintproof

        result = tintproof.load_report(folder).attacks["ccp-fixed"]
    print(
        f"Accuracy {result.accuracy:.1%} ({result.ci95[0]:.1%} to {result.ci95[1]:.1%}), deviation between matrices "
        f"{result.spread.between_matrices * 100:.1f}, in {ours.seconds:.0f} s. The paper's passes: {protocol:.0f} s"
        f"{'' if all_passes else ', scaled'}, {protocol / ours.seconds:.0f} times as long."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["cifar", "photos", "precision"])
    parser.add_argument("--all-passes", action="store_true")
    args = parser.parse_args()
    for part in args.parts:
        if part == "precision":
            precision(args.data, args.all_passes)
        else:
            side_by_side(args.data, {"cifar": False, "photos": True}[part])
