"""Call a layer once for each value of ``fused`` on the command line."""

import ast
import sys

import torch

import normlib.nn

for fused in map(ast.literal_eval, sys.argv[1:]):
    y = normlib.nn.RMSNorm(64, fused=fused)(torch.tensor([3.0, 4.0]).repeat(32))
    print(round(y[0].item(), 4), normlib.__file__, flush=True)
