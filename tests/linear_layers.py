"""Making one linear layer from a matrix, or one block from dummy weights, by the loader's own way."""

import torch
from torch import nn

from omni_models.checkpoint.component import Component, WeightShard
from omni_models.checkpoint.dummy import DummyCheckpoint
from omni_models.checkpoint.tensors import TensorInfo, TensorSource
from omni_models.layers.linear import Linear
from omni_models.quantization.registry import MODES
from omni_models.quantization.unquantized import UnquantizedMethod
from omni_models.runtime.loader import load
from omni_platforms import platform_of

# Tests that run over these cover a new method as soon as it is registered.
METHODS = list(dict.fromkeys([UnquantizedMethod, *(mode.method for mode in MODES.values())]))


class OneMatrix(TensorSource):
    def __init__(self, matrix):
        self.infos = {"weight": TensorInfo(tuple(matrix.shape), "F32")}
        self._matrix = matrix

    def read_float(self, name, index, device):
        return self._matrix[index]


def linear_layer(method, weight, bias=None, dtype=torch.float32, **options):
    out_features, in_features = weight.shape
    with weight.device:
        layer = Linear(in_features, out_features, bias=False, **options)
        layer.set_method(method(platform_of(weight.device), dtype))
    layer.method.load(layer.weights, OneMatrix(weight), "weight", WeightShard(tuple(weight.shape)))
    if bias is not None:
        layer.bias = nn.Parameter(bias.to(dtype), requires_grad=False)
    return layer


def load_dummy_block(block, context, activation="gelu"):
    def stored_names(path):
        if "mlp.up" in path and activation == "swiglu":
            return [path.replace("up", part) for part in ("gate", "up")]
        return [path.replace("qkv", part) for part in "qkv"] if "qkv" in path else [path]

    load(DummyCheckpoint("block", {}), [Component("transformer", block, stored_names)], context)
