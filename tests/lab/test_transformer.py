from functools import partial

import pytest
import torch
from torch.testing import assert_close

from normlib import nn
from normlib.lab import text
from normlib.lab.transformer import Transformer


class Mine(nn.PreNorm):
    pass


@pytest.mark.parametrize("block", [Mine, partial(nn.PreNorm), lambda n, f: nn.PreNorm(n, f)])
def test_any_pre_norm_stack_ends_in_a_norm(block):
    assert isinstance(Transformer(1, block).final_norm, nn.LayerNorm)
    assert isinstance(Transformer(1, block, final_norm=False).final_norm, torch.nn.Identity)


def test_rotary_attention_with_qk_norm_by_hand():
    model = Transformer(1, width=4, heads=1, rotary=True, qk_norm=nn.RMSNorm).double()
    attention, x = model.blocks()[0].branch, torch.randn(1, 3, 4).double()

    def turned(vectors):
        rows = []
        for t, vector in enumerate(torch.nn.functional.rms_norm(vectors[0], (4,))):
            angles = t * torch.tensor([10**0.3, 0.1], dtype=torch.float64)
            turns = [torch.tensor([[a.cos(), -a.sin()], [a.sin(), a.cos()]]) for a in angles]
            rows.append(torch.block_diag(*turns) @ vector)
        return torch.stack(rows)

    logits = turned(attention.query(x)) @ turned(attention.key(x)).T / 2
    weights = (logits + torch.full((3, 3), -torch.inf).triu(1)).softmax(-1)
    assert_close(attention(x), attention.out(weights @ attention.value(x)))


def test_sizes_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="multiple of 8, got 12. Try 16"):
        Transformer(1, width=12, rotary=True)
    with pytest.raises(ValueError, match="for 32 characters, got 40.*context=40"):
        Transformer(1)(torch.zeros(1, 40, dtype=torch.long))


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("block", [nn.PreNorm, nn.PostNorm])
def test_decoding_matches_the_full_pass(device, block, rotary):
    model = Transformer(2, block, rotary=rotary).to(device)
    codes = text.batch(size=2, context=6)[0].to(device)
    steps = [model(codes[:, : t + 1])[:, -1] for t in range(6)]
    assert_close(torch.stack(steps, dim=1), model(codes))


def test_batches_are_windows_of_the_corpus():
    codes, targets = text.batch(size=5, context=12)
    assert torch.equal(codes[:, 1:], targets[:, :-1])
    plain = "".join(c if " " <= c <= "~" else "\x7f" for c in text.corpus())
    assert len(plain) > 50_000
    assert all("".join(chr(code + 32) for code in row) in plain for row in codes.tolist())


def test_a_word_keeps_its_vector_and_padding_is_zero():
    x, mask = text.embed(["a b a", "b"], length=3)
    assert mask.tolist() == [[True, True, True], [True, False, False]]
    assert (x[0, 0] == x[0, 2]).all() and (x[0, 1] == x[1, 0]).all() and not x[~mask].any()
    with pytest.raises(ValueError, match="length=3"):
        text.embed(["a b a"], length=2)
