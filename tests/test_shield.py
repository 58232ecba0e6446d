from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import tintproof
from tintproof.color.spaces import OPPONENT
from tintproof.data.decoding import decode
from tintproof.demo import PHOTOS
from tintproof.models.front_ends import SHIPPED_SHIELD, fit_whitening, shipped_shield, thumbnail


def noise(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def shield():
    return shipped_shield()


@pytest.fixture(scope="module")
def photos():
    prepare = tintproof.Preprocessing(size=96, mean=0, std=1).geometry()
    return torch.stack([prepare(decode(path, "")) for path in sorted(Path(PHOTOS).glob("*.jpg"))]) / 255


def test_whitening_is_choleskys():
    colors = noise(5, 3, 3).double() @ noise(5, 3, 500).double()
    _, factor, inverse = fit_whitening(colors)
    covariances = torch.stack([each.cov(correction=0) for each in colors]) + 1e-5 * torch.eye(3)
    assert torch.allclose(factor, torch.linalg.cholesky(covariances))
    assert torch.allclose(inverse @ factor, torch.eye(3).double(), atol=1e-9)


def test_thumbnails_average_over_areas():
    images = noise(2, 3, 48, 80)
    common_multiple = F.interpolate(images, (96, 160))
    assert torch.allclose(thumbnail(images), F.avg_pool2d(common_multiple, (3, 5)), atol=1e-5)


@pytest.mark.parametrize("image", [noise(1, 1, 32, 32), torch.zeros(1, 1, 32, 32), torch.ones(1, 1, 7, 50)])
def test_gray_and_blank_images_have_tame_gradients(shield, image):
    image = image.repeat(1, 3, 1, 1).requires_grad_()
    shield(image).mean().backward()
    assert image.grad.abs().max() < 10


def test_the_correction_is_one_affine_map(shield, photos):
    shifted = photos.flip(1)
    matrix, offset = shield.correction(thumbnail(shifted))
    expected = torch.einsum("nij,njhw->nihw", matrix, shifted) + offset[..., None, None]
    assert torch.allclose(shield(shifted), expected.clamp(0, 1), atol=1e-5)


def test_the_shipped_shield_is_small_passes_photos_and_restores_their_colors(shield, photos):
    def chroma_error(images):
        return (OPPONENT[1:] @ (images - photos.repeat(5, 1, 1, 1)).flatten(2)).abs().mean()

    assert SHIPPED_SHIELD.stat().st_size < 2_000_000
    assert (shield(photos) - photos).abs().mean((1, 2, 3)).median() * 255 < 2
    shifted = tintproof.mix(photos.repeat(5, 1, 1, 1), noise(20, 3, 3))
    assert chroma_error(shield(shifted)) < 0.7 * chroma_error(shifted)
