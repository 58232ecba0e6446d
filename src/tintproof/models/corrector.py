"""A small network that undoes what light and cameras do, and leaves other images as they are."""

import torch
from torch import Tensor, nn

from tintproof.color.pixels import affine
from tintproof.models.shield import thumbnail

_WIDTH, _HIDDEN = 16, 128
_PLANES = 6
# Places among 256 sorted pixels. The ends show clipping, and the color of the light.
_QUANTILES = [0, 3, 12, 26, 64, 102, 153, 191, 229, 243, 252, 255]
# The gate learns a probability. In use it is steeper, so that an image is either corrected or left alone.
_STEEPNESS = 3
_DARKEST = 1e-4  # A power has no finite slope at black.


class Corrector(nn.Module):
    """Looks at a thumbnail, and predicts a tone curve, a color matrix, and whether to apply them at all.

    It starts as the identity. `caution` is how sure it must be that an image was shifted, in logits.
    """

    caution: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("caution", torch.zeros(()))
        self.features = nn.Sequential(
            *(nn.Conv2d(_PLANES, _WIDTH, 1), nn.ReLU()),
            *(nn.Conv2d(_WIDTH, 2 * _WIDTH, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(2 * _WIDTH, 4 * _WIDTH, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(4 * _WIDTH, 4 * _WIDTH, 3, 2, 1), nn.ReLU()),
        )
        self.summary = nn.Sequential(nn.Linear(8 * _WIDTH + _PLANES * len(_QUANTILES), _HIDDEN), nn.ReLU())
        self.settings = nn.Linear(_HIDDEN, 1 + 3 + 9 + 1)
        self.gate = nn.Linear(_HIDDEN, 1)
        for parameter in (*self.settings.parameters(), *self.gate.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        corrected, evidence = self.propose(images)
        share = (_STEEPNESS * (evidence - self.caution)).sigmoid()[:, None, None, None]
        return images + share * (corrected.clamp(0, 1) - images)

    def propose(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The corrected images, unclipped, and the logit that each one was shifted."""
        summary = self._summarize(thumbnail(images))
        power, gains, leaks, offset = self.settings(summary).split([1, 3, 9, 1], 1)
        matrix = (torch.eye(3, device=images.device) + leaks.unflatten(1, (3, 3)) / 2) * gains.exp()[..., None]
        curved = (images.clamp(min=_DARKEST).log() * power.exp()[..., None, None]).exp()
        return affine(curved, matrix, offset / 10), self.gate(summary)[:, 0]

    def _summarize(self, thumbnails: Tensor) -> Tensor:
        # The constants bring each plane near unit scale.
        red, green, blue = thumbnails.unbind(1)
        chroma = thumbnails.amax(1) - thumbnails.amin(1)
        colors = torch.stack([red - green, blue - green, chroma - 0.25], 1)
        planes = torch.cat([(thumbnails - 0.5) * 4, colors * 6], 1)
        quantiles = planes[:, :, ::2, ::2].flatten(2).sort(2).values[:, :, _QUANTILES]
        features = self.features(planes)
        summary: Tensor = self.summary(
            torch.cat([features.mean((2, 3)), features.amax((2, 3)), quantiles.flatten(1)], 1)
        )
        return summary
