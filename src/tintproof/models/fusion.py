"""The same network with fewer trips through memory, for inference.

This is most of what torch.compile gains on a convolutional network, in a fraction of a second and without a
compiler. It traces the user's code, so whoever uses the result must check it against the original.
"""

import copy
import operator
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")
_RELUS = (F.relu, torch.relu, torch.relu_, "relu", "relu_", nn.ReLU)


def fused(network: nn.Module, example: Tensor, dtype: torch.dtype) -> nn.Module:
    """Fold batch norm into convolutions. On a CPU, also merge each with the shortcut and ReLU that follow it."""
    graph = fx.symbolic_trace(copy.deepcopy(network))
    for node in _convolutions(graph):
        _fold(graph, node)
    graph.to(memory_format=torch.channels_last)
    if example.is_cpu and torch.backends.mkldnn.is_available():
        ShapeProp(graph).propagate(example)
        for node in _convolutions(graph):
            _merge(graph, node, dtype)
        _reuse_shortcuts(graph)
    graph.delete_all_unused_submodules()
    graph.recompile()
    return graph.eval()


def with_float32_head(network: nn.Module, in_place: bool) -> nn.Module:
    """Keep the last linear layer out of autocast. Rounding the logits themselves would be the largest error."""
    network = network if in_place else copy.deepcopy(network)
    for name, module in reversed(list(network.named_modules())):
        if name and type(module) is nn.Linear:
            network.set_submodule(name, _Float32(module))
            break
    return network


class _Float32(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, features: Tensor) -> Any:
        with torch.autocast(features.device.type, enabled=False):
            return self.layer(features.float())


class _MergedConv(nn.Module):
    """One oneDNN call, with the filters already in its own layout."""

    def __init__(self, conv: nn.Conv2d, shape: torch.Size, relu: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.geometry = list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups
        self.relu, self.dtype, self.onto_shortcut = relu, dtype, False
        self.filters = torch.ops.mkldnn._reorder_convolution_weight(conv.weight.to(dtype), *self.geometry, list(shape))
        self.bias = None if conv.bias is None else conv.bias.to(dtype)

    def forward(self, features: Tensor, shortcut: Tensor | None = None) -> Any:
        convolve, features = torch.ops.mkldnn._convolution_pointwise, self._fitting(features)
        if shortcut is None:
            return convolve(features, self.filters, self.bias, *self.geometry, "relu" if self.relu else "none", [], "")
        after: Any = "add", None, "relu" if self.relu else None, [], None
        rest = self.filters, self.bias, *self.geometry, *after
        if self.onto_shortcut:
            return torch.ops.mkldnn._convolution_pointwise_.binary(self._fitting(shortcut), features, *rest)
        return convolve.binary(features, self._fitting(shortcut), *rest)

    def _fitting(self, features: Tensor) -> Tensor:
        return features.to(self.dtype).contiguous(memory_format=torch.channels_last)


def _fold(graph: fx.GraphModule, node: fx.Node) -> None:
    """Into a new module for each call, since one convolution may be called twice."""
    if norm := _only_user(graph, node, (nn.BatchNorm2d,)):
        conv, statistics = (cast(Any, graph.get_submodule(str(each.target))) for each in (node, norm))
        if statistics.track_running_stats:
            _replace(graph, [node, norm], fuse_conv_bn_eval(conv, statistics), node.all_input_nodes)


def _merge(graph: fx.GraphModule, node: fx.Node, dtype: torch.dtype) -> None:
    conv: Any = graph.get_submodule(str(node.target))
    if conv.padding_mode != "zeros" or isinstance(conv.padding, str):
        return
    chain, inputs = [node], node.all_input_nodes
    if (add := _only_user(graph, node, _ADDS)) and len(add.all_input_nodes) == 2 and not add.kwargs:
        (shortcut,) = (each for each in add.all_input_nodes if each is not node)
        if _shape(shortcut) == _shape(node):
            chain, inputs = [node, add], [*inputs, shortcut]
    if relu := _only_user(graph, chain[-1], _RELUS):
        chain.append(relu)
    _replace(graph, chain, _MergedConv(conv, _shape(inputs[0]), bool(relu), dtype), inputs)


def _reuse_shortcuts(graph: fx.GraphModule) -> None:
    """Adding onto a shortcut's own memory is faster. That is safe if only earlier convolutions have touched it."""
    for node in graph.graph.nodes:
        if _operation(graph, node) is _MergedConv and len(node.all_input_nodes) == 2:
            shortcut = node.all_input_nodes[1]
            others = [shortcut, *(user for user in shortcut.users if user is not node)]
            safe = all(other < node and _operation(graph, other) is _MergedConv for other in others)
            cast(Any, graph.get_submodule(node.target)).onto_shortcut = safe


def _replace(graph: fx.GraphModule, chain: list[fx.Node], module: nn.Module, inputs: list[fx.Node]) -> None:
    graph.add_submodule(name := f"fused_{chain[0].name}", module)
    with graph.graph.inserting_after(chain[-1]):
        chain[-1].replace_all_uses_with(graph.graph.call_module(name, tuple(inputs)), propagate_meta=True)
    for replaced in reversed(chain):
        graph.graph.erase_node(replaced)


def _convolutions(graph: fx.GraphModule) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if _operation(graph, node) is nn.Conv2d]


def _only_user(graph: fx.GraphModule, node: fx.Node, operations: tuple[object, ...]) -> fx.Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and _operation(graph, users[0]) in operations else None


def _operation(graph: fx.GraphModule, node: fx.Node) -> object:
    return type(graph.get_submodule(str(node.target))) if node.op == "call_module" else node.target


def _shape(node: fx.Node) -> Any:
    return getattr(node.meta.get("tensor_meta"), "shape", None)
