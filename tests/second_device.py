"""A second device for any machine. Its tensors live in CPU memory, and it refuses what a GPU would refuse.

It registers a torch backend, which cannot be undone, so it is for a process of its own.
"""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "remote"

_setup_privateuseone_for_python_backend(NAME)
getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16]

_INDEXING = ("aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_")


class RemoteTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, local):
        if local.dtype == torch.float64:
            raise TypeError("This device has no float64, like Apple's MPS")
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, local.shape, dtype=local.dtype, device=f"{NAME}:0", **layout)
        tensor.local = local
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})

    def tolist(self):
        return self.local.tolist()

    def __deepcopy__(self, memo):
        twin = RemoteTensor(self.local.clone())
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol):
        return self.local.__reduce_ex__(protocol)


def _require_one_device(operation, args, kwargs):
    """As on a GPU, single numbers and indices may come from the CPU."""
    is_indexing = operation._schema.name in _INDEXING and isinstance(args[0], RemoteTensor)
    for operand in tree_leaves((args[0], args[2:]) if is_indexing else (args, kwargs)):
        is_written = operation._schema.is_mutable and operand is args[0]
        if type(operand) in (torch.Tensor, torch.nn.Parameter) and (operand.ndim or is_written):
            raise RuntimeError(f"{operation} got tensors on two devices")


def _compute(operation, args, kwargs):
    reads_remote = any(isinstance(leaf, RemoteTensor) for leaf in tree_leaves((args, kwargs)))
    writes_remote = kwargs["device"].type == NAME if kwargs.get("device") else reads_remote
    if not reads_remote and not writes_remote:
        return operation(*args, **kwargs)
    is_transfer = operation is torch.ops.aten.copy_.default
    if reads_remote and not is_transfer:
        _require_one_device(operation, args, kwargs)
    local_args, local_kwargs = tree_map_only(RemoteTensor, lambda tensor: tensor.local, (args, dict(kwargs)))
    if kwargs.get("device"):
        local_kwargs["device"] = torch.device("cpu")
    result = operation(*local_args, **local_kwargs)
    if is_transfer or not writes_remote:
        return args[0] if is_transfer else result
    result = tree_map_only(torch.Tensor, RemoteTensor, result)
    return return_and_correct_aliasing(operation, args, kwargs, result) if reads_remote else result


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})


@contextmanager
def available():
    torch._C._set_only_lift_cpu_tensors(True)
    with _Factories(), torch.autograd.set_multithreading_enabled(False):
        yield NAME
