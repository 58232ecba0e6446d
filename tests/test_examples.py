"""The recipes for other libraries' loops, each run in its library."""

import itertools

import albumentations as A
import kornia.augmentation as K
import numpy as np
import pytest
import torch
import with_albumentations
import with_keras
import with_kornia

from tintproof import mix

IMAGE = np.random.default_rng(0).integers(30, 120, (6, 6, 3), dtype=np.uint8)


def test_albumentations():
    pipeline = A.Compose([with_albumentations.RandomCCP(1, 30, p=1)], seed=0, save_applied_params=True)
    first, second = (pipeline(image=IMAGE, mask=IMAGE) for _ in range(2))
    ((_, drawn),) = first["applied_transforms"]
    assert np.array_equal(first["image"], mix(IMAGE, drawn["weights"], 1, 30))
    assert not np.array_equal(first["image"], second["image"])
    assert np.array_equal(first["mask"], IMAGE)


def test_albumentations_draws_each_light_from_its_own_seed():
    pipelines = [A.Compose([with_albumentations.RandomLight("stops=-3..-1", p=1)], seed=0) for _ in range(2)]
    first, again, second = (pipelines[at](image=IMAGE, mask=IMAGE) for at in (0, 1, 0))
    assert np.array_equal(first["image"], again["image"])
    assert first["image"].mean() != second["image"].mean() < 0.8 * IMAGE.mean()
    assert np.array_equal(first["mask"], IMAGE)


@pytest.mark.parametrize("kind", [with_kornia.RandomCCP, with_kornia.RandomLight])
def test_kornia(kind):
    torch.manual_seed(0)
    batch = torch.from_numpy(IMAGE).permute(2, 0, 1).repeat(100, 1, 1, 1) / 255
    masks = (batch[:, :1] > 0.3).float()
    images, same_masks = K.AugmentationSequential(kind(p=0.5), data_keys=["input", "mask"])(batch, masks)
    changed = (images != batch).flatten(1).any(1)
    assert 30 < changed.sum() - 4 < len(images[changed].unique(dim=0)) < 70  # Two may draw the same light.
    assert torch.equal(same_masks, masks)


@pytest.mark.parametrize("batches_of", [with_keras.ccp_batches, with_keras.light_batches])
def test_numpy_batches_are_fresh_each_epoch_and_leave_the_data_alone(batches_of):
    images = np.stack([IMAGE] * 50)
    batches, labels = zip(*itertools.islice(batches_of(images, np.arange(50), 20), 6), strict=True)
    assert sorted(np.concatenate(labels[:3])) == list(range(50))
    seen = np.concatenate(batches)
    changed = seen[(seen != IMAGE).any((1, 2, 3))]
    assert 30 < len(changed) - 5 < len(np.unique(changed, axis=0)) < 80
    assert (images == IMAGE).all()


@pytest.mark.filterwarnings("ignore:__array__")
@pytest.mark.parametrize("batches_of", [with_keras.ccp_batches, with_keras.light_batches])
def test_keras_learns_from_the_batches(monkeypatch, tmp_path, batches_of):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    keras.utils.set_random_seed(0)
    stripes = np.broadcast_to((np.arange(6) % 2 * 100).astype(np.uint8)[:, None, None], (6, 6, 3))
    images, labels = np.stack([stripes, stripes.transpose(1, 0, 2)] * 16), np.array([0, 1] * 16)
    model = keras.Sequential([keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(batches_of(images, labels, 16), steps_per_epoch=20, shuffle=False, verbose=0)
    assert (model.predict(mix(images, np.eye(3)), verbose=0).argmax(1) == labels).all()


def test_the_wrapping_attack_is_the_notebooks_arithmetic():
    from wrap_around import WrappingCCP

    pixels, weights = np.uint8([250, 200, 100]), np.float32([[0.9, 0.8, 0.7], [0.1, 0.2, 0.3], [0.5, 0.5, 0.5]])
    ours = WrappingCCP().render(torch.from_numpy(pixels).view(1, 3, 1, 1), torch.from_numpy(weights)[None])
    assert ours.flatten().tolist() == ((weights @ pixels / 3).astype(np.uint8) * np.uint8(2)).tolist() == [46, 62, 182]
