"""Opens a torch file without running code in it, whatever a training script saved beside its weights."""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from tintproof.errors import InputError, reason

_MOST_CLASSES = 300


class Ignored(list[Any]):
    """Takes the place of an object that the file names. The real class is never imported or called."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _AsMapping:
    """Takes the place of a kind of dict, which may hold the weights or the class names."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict(*[given for given in arguments if isinstance(given, dict)][:1])


def load_plain_data(path: Path) -> Any:
    """Each class that torch's safe loader stops at gets a stand-in, and the file is read again."""
    stand_ins: dict[str, type] = {}
    for _ in range(_MOST_CLASSES):
        try:
            with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            if named and named[1].startswith(("ultralytics.", "models.yolo.")):
                raise InputError(
                    f"{path} is an Ultralytics checkpoint, which runs code when loaded. "
                    f"Run `yolo export model={path} format=onnx`, and give that file."
                ) from error
            if named and named[1] not in stand_ins:
                # torch leaves out the module of a built-in class.
                for name in (named[1], f"builtins.{named[1]}"):
                    stand_ins[name] = type(name, (Ignored,), {"__module__": "stand-in"})
            elif taking_items := re.search(r"SETITEMS? .*'stand-in\.(\S+)'", str(error)):
                stand_ins[taking_items[1]] = _AsMapping
            else:
                raise _not_plain(path, named and named[1]) from error
        except Exception as error:  # A damaged file raises whatever it trips into.
            raise InputError(f"{path} is damaged or not a checkpoint ({reason(error)}). Copy it again.") from error
    raise _not_plain(path, None)


def _not_plain(path: Path, named: str | None) -> InputError:
    return InputError(
        f"{path} is not a file of plain weights{f' (it names {named})' if named else ''}, and anything else "
        "could run code when loaded. Save them with torch.save(model.state_dict(), path)."
    )
