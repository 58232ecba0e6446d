"""A small network that undoes color shifts before a model sees them."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tintproof.color.pixels import affine
from tintproof.color.whitening import OPPONENT, fit_whitening

SHIPPED_SHIELD = Path(__file__).parent.parent / "assets" / "shield.safetensors"
THUMBNAIL_SIDE = 32

_WIDTH, _HIDDEN = 32, 256
_LOCAL_STRIDE = 4


class Shield(nn.Module):
    """Looks at a thumbnail, predicts one affine color correction, and applies it at full size.

    The correction repaints the whitened colors, and a gate blends it with doing nothing. So a normal image
    passes nearly unchanged, and a repainted one does not depend on how strong the shift was.
    """

    opponent: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("opponent", OPPONENT.clone(), persistent=False)
        self.local = nn.Sequential(_conv(6, _WIDTH, 2), _conv(_WIDTH, 2 * _WIDTH, 2), _conv(2 * _WIDTH, 2 * _WIDTH))
        self.scene = nn.Sequential(_conv(2 * _WIDTH, 3 * _WIDTH, 2), _conv(3 * _WIDTH, 3 * _WIDTH))
        self.statistics = _dense(15, 2 * _WIDTH)
        self.summary = _dense(3 * _WIDTH + 2 * _WIDTH + 3 * 2 * _WIDTH, _HIDDEN)
        self.outputs = nn.Linear(_HIDDEN, 9 + 3 + 1)
        self.palette = nn.Linear(_HIDDEN, 3 * 2 * _WIDTH)
        for parameter in (*self.outputs.parameters(), *self.palette.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return affine(images, *self.correction(thumbnail(images))).clamp(0, 1)

    def correction(self, thumbnails: Tensor) -> tuple[Tensor, Tensor]:
        """The matrices `(N, 3, 3)` and offsets `(N, 3)` that restore these images, in RGB."""
        colors = self.opponent @ thumbnails.flatten(2)
        mean, factor, inverse = fit_whitening(colors)
        white = inverse @ (colors - mean)
        paint, tint, gate = self._predict(colors, white, mean, factor)

        # Brightness starts from what it was, and chroma from gray.
        brightness = colors.new_tensor([[1.0], [0.0], [0.0]])
        matrix = (paint + brightness * factor) @ inverse
        offset = tint + brightness * mean - matrix @ mean
        identity = torch.eye(3, dtype=colors.dtype, device=colors.device)
        to_rgb = self.opponent.T
        return identity + gate * (to_rgb @ matrix @ self.opponent - identity), (gate * (to_rgb @ offset))[..., 0]

    def _predict(self, colors: Tensor, white: Tensor, mean: Tensor, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # The constants bring each input near unit scale, and let each output start with small steps.
        scaled = (colors - colors.new_tensor([[0.8], [0.0], [0.0]])) * colors.new_tensor([[2.0], [5.0], [5.0]])
        planes = torch.cat([scaled, white], 1).unflatten(2, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        local = self.local(planes.contiguous(memory_format=torch.channels_last))
        spreads = factor.flatten(1)[:, ::4]
        statistics = self.statistics(torch.cat([mean.flatten(1) * 3, factor.flatten(1) * 5, spreads.log() / 2], 1))

        # Which whitened color goes with each feature. If sky is found, this says which direction is blue.
        coarse = F.avg_pool2d(planes[:, 3:], _LOCAL_STRIDE).flatten(2)
        pairings = local.flatten(2) @ coarse.mT / coarse.shape[2]

        summary = self.summary(torch.cat([self.scene(local).mean((2, 3)), statistics, pairings.flatten(1)], 1))
        paint, tint, gate = self.outputs(summary).split([9, 3, 1], 1)
        paint = 0.1 * paint.unflatten(1, (3, 3)) + 0.03 * self.palette(summary).unflatten(1, (3, -1)) @ pairings
        return paint, 0.2 * tint[..., None], gate[..., None].sigmoid()


def thumbnail(images: Tensor, side: int = THUMBNAIL_SIDE) -> Tensor:
    """Average over areas, as two matrix products, which export to ONNX at any size."""
    height, width = images.shape[-2:]
    if height == width == side:
        return images
    return _averaging(height, side, images) @ images @ _averaging(width, side, images).T


def _averaging(length: int, side: int, like: Tensor) -> Tensor:
    """The share that each of `length` pixels has in each of a thumbnail's."""
    edges = torch.arange(side + 1, dtype=like.dtype, device=like.device)[:, None] * length / side
    covered = (edges - torch.arange(length, dtype=like.dtype, device=like.device)).clamp(0, 1)
    return (covered[1:] - covered[:-1]) * side / length


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def _dense(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU())
