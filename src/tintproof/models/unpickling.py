"""Opens a torch file without running code in it, whatever plain data a training script saved beside its weights."""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tintproof.errors import InputError, reason


class _Ignored:
    """Takes the place of an object that says nothing about the weights. The real class is never called."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _IgnoredList(list[Any], _Ignored):
    def __init__(self, *arguments: Any) -> None:
        pass


def _as_mapping(*arguments: Any) -> OrderedDict[Any, Any]:
    return OrderedDict(*[given for given in arguments if isinstance(given, dict)][:1])


_IGNORED = {
    "argparse": "Namespace",
    "builtins": "bool dict float frozenset int list object range slice str tuple",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "numpy": "dtype ndarray float16 float32 float64 int32 int64",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.core.numeric": "_frombuffer",
    "numpy._core.numeric": "_frombuffer",
    "numpy.dtypes": " ".join(np.dtypes.__all__),
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
    "pathlib": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "Path PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
    "typing": "Any",
    "uuid": "UUID",
}
_MAPPINGS = (
    "collections.defaultdict",
    "easydict.EasyDict",
    "yacs.config.CfgNode",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
)
_STAND_INS: list[Any] = [
    *((_Ignored, f"{module}.{name}") for module, names in _IGNORED.items() for name in names.split()),
    *((_as_mapping, name) for name in _MAPPINGS),
    (_IgnoredList, "collections.deque"),
]


def load_plain_data(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_STAND_INS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        if named and named[1].startswith(("ultralytics.", "models.yolo.")):
            raise InputError(
                f"{path} is an Ultralytics checkpoint, which runs code when loaded. "
                f"Run `yolo export model={path} format=onnx`, with `nms=True` for a detector, and give that file."
            ) from error
        raise InputError(
            f"{path} is not a file of plain weights{f' (it names {named[1]})' if named else ''}, and anything else "
            "could run code when loaded. Save them with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # A damaged file raises whatever it trips into.
        raise InputError(f"{path} is damaged or not a checkpoint ({reason(error)}). Copy it again.") from error
