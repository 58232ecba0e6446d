"""What stands in front of a hardened network: a shield against remixed channels, a corrector of light, or both."""

from typing import NamedTuple

from safetensors.torch import load_file
from torch import nn

from tintproof.models.corrector import Corrector, GatedCorrector
from tintproof.models.shield import SHIPPED_SHIELD, Shield
from tintproof.models.weights import Weights, load_weights


class FrontEnd(NamedTuple):
    shield: Shield | None = None
    corrector: Corrector | GatedCorrector | None = None

    @classmethod
    def of(cls, module: nn.Module | None) -> "FrontEnd":
        parts = [] if module is None else list(module.modules())
        shield = next((part for part in parts if isinstance(part, Shield)), None)
        return cls(shield, next((part for part in parts if isinstance(part, Corrector | GatedCorrector)), None))

    def module(self) -> nn.Module | None:
        parts = [part for part in self if part is not None]
        return nn.Sequential(*parts).eval() if len(parts) > 1 else next(iter(parts), None)


def build_front_end(weights: Weights, source: object) -> nn.Module:
    """Its weights' names tell which parts it has."""
    has_corrector = any(name.endswith("caution") for name in weights)
    has_shield = not has_corrector or any("palette" in name for name in weights)
    corrector = GatedCorrector if any(name.endswith("gate.bias") for name in weights) else Corrector
    module = FrontEnd(Shield() if has_shield else None, corrector() if has_corrector else None).module()
    assert module is not None
    load_weights(module, weights, source)
    return module.eval()


def shipped_shield() -> Shield:
    shield = Shield()
    load_weights(shield, load_file(SHIPPED_SHIELD), SHIPPED_SHIELD)
    return shield.eval()
