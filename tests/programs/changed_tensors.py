"""Change a tensor between the two passes in each way that a kernel could not survive."""

import torch

from normlib import nn


def freed(tensor):
    tensor.untyped_storage().resize_(0)


def replaced(tensor, values):
    tensor.data = values


CHANGES = [
    lambda layer, x: layer.half(),
    lambda layer, x: layer.bfloat16(),
    lambda layer, x: replaced(layer.weight, torch.empty(0)),
    lambda layer, x: replaced(x, torch.empty(2, 128)),
    lambda layer, x: freed(layer.weight),
    lambda layer, x: freed(x),
]


def report(call, *arguments):
    try:
        call(*arguments)
        print("no error")
    except RuntimeError:
        print("RuntimeError")


for kind in (nn.RMSNorm, nn.LayerNorm):
    for change in CHANGES:
        layer, x = kind(128, fused=True), torch.randn(6, 128, requires_grad=True)
        y = layer(x)
        change(layer, x)
        report(y.backward, torch.randn(6, 128))

# The operator, as an exported program calls it, with too short a weight and with k past the row.
report(
    torch.ops.normlib.norm, torch.randn(6, 128), torch.ones(4), None, 128, 128, True, 0, 0, False
)
report(torch.ops.normlib.norm, torch.randn(6, 128), None, None, 128, 10**9, False, 0, 0, False)
