"""CLIP, SigLIP and their like, as classifiers of whatever classes are named."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tintproof.errors import InputError
from tintproof.models.classes import spellings

DEFAULT_PROMPT = "a photo of a {}"

_TEXTS_AT_ONCE = 64


class ZeroShot(nn.Module):
    """The image encoder, and an embedding of each class's prompt. The text encoder runs once, and is never copied."""

    texts: Tensor

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.encoder = copy.copy(model)
        self.encoder._modules = {name: part for name, part in model._modules.items() if name != "text_model"}
        self.prompt = DEFAULT_PROMPT
        self._encode = _text_encoder(model, tokenizer)
        self.register_buffer("texts", self._encode([self.prompt] * 2))  # Until there are classes.

    def forward(self, images: Tensor) -> Tensor:
        features = F.normalize(self.encoder.get_image_features(pixel_values=images).pooler_output)
        logits: Tensor = features @ self.texts.T * self.encoder.logit_scale.exp()
        return logits + getattr(self.encoder, "logit_bias", 0)

    def asked_about(self, classes: Sequence[str] | None, prompt: str | None) -> "ZeroShot":
        asked = copy.copy(self)
        asked._buffers, asked.prompt = dict(self._buffers), prompt or self.prompt
        if "{}" not in asked.prompt:
            raise InputError(f"--prompt needs {{}} where the class's name goes, as in '{DEFAULT_PROMPT}'.")
        if classes is not None:
            asked.texts = self._encode([asked.prompt.replace("{}", spellings(name)[0]) for name in classes])
        return asked


def _text_encoder(model: Any, tokenizer: Any) -> Callable[[list[str]], Tensor]:
    # SigLIP was trained on texts that are padded to its full length, and reads the last place.
    length = model.config.text_config.max_position_embeddings
    padding = "max_length" if "siglip" in model.config.model_type else True

    @torch.no_grad()
    def encode(texts: list[str]) -> Tensor:
        parts = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            chunk = texts[start : start + _TEXTS_AT_ONCE]
            tokens = tokenizer(chunk, padding=padding, max_length=length, truncation=True, return_tensors="pt")
            parts.append(model.get_text_features(**tokens).pooler_output)
        return F.normalize(torch.cat(parts))

    return encode
