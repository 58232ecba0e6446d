import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from toys import COLORS, accuracy, tinted

from tintproof import InputError, audit, load_data

ARRAY = np.stack([tinted(channel, 0) for channel in range(3)])
TENSOR, LABELS = torch.from_numpy(ARRAY).permute(0, 3, 1, 2), np.arange(3)
TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


@pytest.mark.parametrize(
    "data",
    [
        (ARRAY / 255, LABELS[:, None]),
        (TENSOR, torch.arange(3)),
        TensorDataset(TENSOR / 255, torch.arange(3)),
        [(tinted(channel, 0), name) for channel, name in enumerate(COLORS)],
        [{"image": image, "label": label} for label, image in enumerate(ARRAY)],
    ],
)
def test_every_form_gives_the_same_images_and_labels(model, data):
    images = load_data(data, classes=COLORS)
    assert images.fingerprint == load_data((ARRAY, LABELS), classes=COLORS).fingerprint
    assert accuracy(model, images) == 1


def test_a_dataset_brings_its_own_class_names(model, colors):
    """ImageFolder numbers blue 0, and the model numbers it 2."""
    assert accuracy(model, Subset(ImageFolder(colors, v2.Compose(TO_FLOAT)), [0, 15, 29])) == 1


def test_bare_numbers_are_never_taken_for_outputs(model):
    with pytest.raises(InputError, match="--label-order"):
        audit(model, (ARRAY, LABELS))
    assert (accuracy(model, (ARRAY, LABELS), label_order="index"), accuracy(model, ARRAY)) == (1, None)


@pytest.mark.parametrize(
    ("transform", "message"),
    [(v2.Normalize([0.5] * 3, [0.25] * 3), "Leave Normalize out"), (v2.RandomCrop(4), "random transforms")],
)
def test_a_dataset_that_would_mislead_is_refused(colors, transform, message):
    with pytest.raises(InputError, match=message):
        load_data(ImageFolder(colors, v2.Compose([*TO_FLOAT, transform])))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ARRAY.astype(float), r"floats in 0\.\.1"),
        (ARRAY / 255 / 8 - 0.05, "do not center"),
        (TENSOR.numpy(), r"arrays \(H, W, 3\)"),
        ((ARRAY, np.eye(3) / 2), "a row of 0 and 1"),
        ((ARRAY, LABELS[:2]), "3 images and 2 labels"),
        (torch.utils.data.DataLoader(TensorDataset(TENSOR)), "not a DataLoader"),
    ],
)
def test_bad_arrays(data, message):
    with pytest.raises(InputError, match=message):
        load_data(data)
