"""Find out whether a vision model breaks when colors shift, see where, and fix it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tintproof.attacks import Attack as Attack
    from tintproof.attacks import Search as Search
    from tintproof.attacks import Sweep as Sweep
    from tintproof.auditing.audit import audit as audit
    from tintproof.batch import Batch as Batch
    from tintproof.calibrating import calibrate as calibrate
    from tintproof.color.ccp import mix as mix
    from tintproof.data.opening import load_data as load_data
    from tintproof.errors import InputError as InputError
    from tintproof.errors import NoSafeModel as NoSafeModel
    from tintproof.hardening.harden import harden as harden
    from tintproof.models.classifier import Classifier as Classifier
    from tintproof.models.loading import load_model as load_model
    from tintproof.models.onnx_export import export as export
    from tintproof.models.preprocessing import Preprocessing as Preprocessing
    from tintproof.paper.reproduce import reproduce as reproduce
    from tintproof.perturbing import perturb as perturb
    from tintproof.report.comparison import compare as compare
    from tintproof.report.gate import gate as gate
    from tintproof.report.store import Report as Report
    from tintproof.report.store import load_report as load_report
    from tintproof.runtime.progress import Progress as Progress
    from tintproof.runtime.randomness import Draws as Draws
    from tintproof.training.recipe import Recipe as Recipe
    from tintproof.training.train import train as train
    from tintproof.transforms import RandomCCP as RandomCCP
    from tintproof.transforms import RandomLight as RandomLight

# Imported on first use: torch takes seconds to load, and neither --help nor reading a report needs it.
_HOMES = {
    "Attack": "attacks",
    "Batch": "batch",
    "Classifier": "models.classifier",
    "Draws": "runtime.randomness",
    "InputError": "errors",
    "NoSafeModel": "errors",
    "Preprocessing": "models.preprocessing",
    "Progress": "runtime.progress",
    "RandomCCP": "transforms",
    "RandomLight": "transforms",
    "Recipe": "training.recipe",
    "Report": "report.store",
    "Search": "attacks",
    "Sweep": "attacks",
    "audit": "auditing.audit",
    "calibrate": "calibrating",
    "compare": "report.comparison",
    "export": "models.onnx_export",
    "gate": "report.gate",
    "harden": "hardening.harden",
    "load_data": "data.opening",
    "load_model": "models.loading",
    "load_report": "report.store",
    "mix": "color.ccp",
    "perturb": "perturbing",
    "reproduce": "paper.reproduce",
    "train": "training.train",
}


def __dir__() -> list[str]:
    return list(_HOMES)


if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tintproof' has no attribute '{name}'")
        return getattr(import_module(f"tintproof.{_HOMES[name]}"), name)
