import copy
import math

import pytest
import torch
from torch import nn

from normlib import audit
from tests.audit.models import branch, post, stack
from tests.audit.norms import Calls, Written

pytestmark = pytest.mark.slow

X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))


def ported(model, **options):
    """The same stack under other names, with norms of another class."""
    port = nn.Sequential()
    for index, block in enumerate(copy.deepcopy(model)):
        old = block.parts[0] if isinstance(block, Calls) else block
        new = Written(8, **{"eps": 1e-6} | options)
        new.p = old.weight
        if isinstance(block, Calls):
            block.parts[0] = new
        port.add_module(f"b{index}", block if isinstance(block, Calls) else new)
    return port


def test_a_faithful_port_agrees_whatever_it_would_do_in_16_bits(device):
    a = stack().to(device)
    found = audit.compare_models(a, ported(a, before=True, widen=False), X.to(device))
    assert found == [] and found.parting is None and found.output_gap < 1e-6
    assert str(found).startswith("all 7 pairs of norms agree")


def test_a_fault_in_every_layer_is_one_sentence():
    a = stack()
    found = audit.compare_models(a, ported(a, eps=1e-3), X)
    (sentence,) = found
    assert sentence.startswith("b's 'b0.parts.0' and 6 more") and "b has eps 0.001" in sentence
    assert found.modules[sentence] == [*(f"b{i}.parts.0" for i in range(6)), "b6"]


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("where", ["0.parts.0", "2.parts.0", "3.parts.0", "4"])
def test_one_missing_norm_misaligns_nothing(where, trained):
    a = stack(4, trained)
    b = copy.deepcopy(a)
    b.set_submodule(where, nn.Identity())
    missing, extra = audit.compare_models(a, b, 30 * X), audit.compare_models(b, a, 30 * X)
    assert [line.split(" (")[0] for line in missing] == [f"a's {where!r}: missing from b"]
    assert [line.split(",")[0] for line in extra] == [f"b's {where!r}: extra"]
    assert len(missing.gaps) == 4 and all(x == y for x, y, _ in missing.gaps + extra.gaps)


def test_a_missing_norm_where_there_is_no_stream():
    a = nn.Sequential(*(m for _ in range(4) for m in (branch(), nn.LayerNorm(8))))
    b = copy.deepcopy(a)
    b[3] = nn.Identity()
    assert list(audit.compare_models(a, b, X).modules.values()) == [["3"]]


def test_wrongly_loaded_weights_are_named():
    a = stack()
    b = ported(a)
    b.b1.parts[0].p, b.b2.parts[0].p = b.b2.parts[0].p, b.b1.parts[0].p
    b.b3.parts[0].p.data.fill_(1)
    b.b4.parts[0].p.data[5] += 1e-3
    b.b5.parts[0].p.data[5] = math.nan
    found = audit.compare_models(a, b, X)
    want = ["uses 1 later", "uses 1 earlier", "not loaded", "is not a's", "'p' holds NaN"]
    assert list(found.modules.values()) == [[f"b{i}.parts.0"] for i in range(1, 6)]
    assert all(map(str.__contains__, found, want))


def test_an_offset_is_a_fault_unless_the_loader_made_up_for_it():
    a = stack(1)
    b = ported(a, offset=1)
    (sentence,) = audit.compare_models(a, b, X)
    assert "b's gain is 1 + w" in sentence
    for norm in (b.b0.parts[0], b.b1):
        norm.p.data -= 1
    assert audit.compare_models(a, b, X) == []


def test_a_bfloat16_port_of_a_float32_original():
    a = stack()
    b = ported(a, before=True).bfloat16()
    found = audit.compare_models(a, b, X)
    assert found == [] and found.parting is None and found.output_gap > 1e-4
    b.b3.parts[0].p.data[0] *= 1.1
    assert list(audit.compare_models(a, b, X).modules.values()) == [["b3.parts.0"]]
    (sentence,) = audit.compare_models(a, ported(a, widen=False).bfloat16(), X)
    assert "does not widen" in sentence
    (sentence,) = audit.compare_models(a.bfloat16(), ported(a, before=True), X.bfloat16())
    assert "casts back before the gain" in sentence


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("spoil", "want"),
    [(0, (None, "1.0.parts.0")), (1, ("1.1.parts.0", "1.2.parts.0")), (2, ("1.3", None))],
)
def test_where_the_outputs_part_when_the_norms_agree(spoil, want, dtype):
    a = nn.Sequential(nn.Linear(8, 8), stack(3), nn.Linear(8, 8))
    b = copy.deepcopy(a).to(dtype)
    [b[0], b[1][1].parts[1][0], b[2]][spoil].weight.data.neg_()
    found = audit.compare_models(a, b, X)
    assert found == [] and found.parting == want
    assert all(repr(name) in str(found) for name in want if name)


def heads(layout, norm):
    def block(x, f, n):
        return x + f(layout(f(x).unflatten(-1, (2, 4)), n).flatten(-2))

    torch.manual_seed(0)
    return Calls(block, branch(), norm)


@pytest.mark.parametrize(
    ("layout", "norm", "words"),
    [
        (lambda q, n: n(q.transpose(1, 2)).transpose(1, 2), nn.RMSNorm(4, 1e-6), None),
        (lambda q, n: n(q.flatten(-2)).view_as(q), nn.RMSNorm(8, 1e-6), "8 entries at a time"),
        (
            lambda q, n: n(q),
            Calls(lambda q: q * (q.square().mean(1, keepdim=True) + 1e-6).rsqrt()),
            "axes (-3,)",
        ),
    ],
)
def test_qk_norm_is_probed_at_its_real_shape(layout, norm, words):
    found = audit.compare_models(
        heads(lambda q, n: n(q), nn.RMSNorm(4, 1e-6)), heads(layout, norm), X
    )
    assert len(found) == (words is not None) and all(words in line for line in found)
    assert found.gaps[0][2] < 1e-6


def test_a_post_norm_port_of_a_pre_norm_model():
    a = stack(3)
    b = copy.deepcopy(a)
    for block in b[:3]:
        block.function = post(None).function
    (sentence,) = audit.compare_models(a, b, X)
    assert "b's placement is 'post' where a's is 'pre'" in sentence


@pytest.mark.parametrize(
    "spoil",
    [
        lambda b: b[0].running_var.mul_(1.1),
        lambda b: setattr(b[1], "num_groups", 4),
        lambda b: setattr(b[1], "eps", 1e-6),
    ],
)
def test_norms_without_a_formula_are_compared_by_their_outputs(spoil):
    a, x = nn.Sequential(nn.BatchNorm1d(8), nn.GroupNorm(2, 8)).eval(), torch.randn(3, 8, 5)
    b = copy.deepcopy(a)
    assert audit.compare_models(a, b, x) == []
    spoil(b)
    (sentence,) = audit.compare_models(a, b, x)
    assert "acts differently" in sentence


def test_models_with_no_norms_or_outputs_of_other_shapes():
    found = audit.compare_models(nn.Linear(8, 3), nn.Linear(8, 4), X)
    assert (found, found.output_gap) == ([], None) and "different shapes" in str(found)


def test_bad_arguments():
    with pytest.raises(TypeError, match="b must be a torch.nn.Module, got OrderedDict"):
        audit.compare_models(stack(1), stack(1).state_dict(), X)
    with pytest.raises(TypeError, match="example must be a tensor"):
        audit.compare_models(stack(1), stack(1), X.numpy())
