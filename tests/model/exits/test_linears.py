import pytest
import torch
from torch import nn

from hf_latent.model.backbone.hooks import hook_linears, overriding_linears
from hf_latent.model.backbone.linears import few_rows_product

from ...helpers import QUESTIONS, assert_close, generate, with_random_gates

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="these products are for MKL")


def few_rows(layer):
    hook_linears([layer])
    return overriding_linears(few_rows_product)


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (3,), (1, 7), (2, 4), (1, 20), (3, 20)])
@pytest.mark.parametrize("bias", [False, True])
def test_the_other_order_gives_the_same_product(shape, bias):
    layer, x = nn.Linear(6, 5, bias=bias), torch.randn(*shape, 6)
    expected = layer(x)
    with few_rows(layer):
        actual = layer(x)
    assert_close(actual, expected)
    assert actual.is_contiguous()


@pytest.mark.parametrize("rows", [2, 7])
def test_a_transposed_weight_and_autocast_give_the_same_product(rows):
    layer, x = nn.Linear(6, 5), torch.randn(6, rows).T
    layer.weight = nn.Parameter(torch.randn(6, 5).T)
    for casts in (False, True):
        with torch.autocast("cpu", enabled=casts):
            expected = layer(x)
            with few_rows(layer):
                torch.testing.assert_close(layer(x), expected)


def test_only_verifying_passes_multiply_in_the_other_order(monkeypatch):
    model, rows, product = with_random_gates("llama"), set(), few_rows_product
    monkeypatch.setattr(
        "hf_latent.model.backbone.runner.few_rows_product", lambda layer, x: rows.add(x.shape[1]) or product(layer, x)
    )
    generate(model, QUESTIONS[0], 12, early_exit="verified", exit_threshold=0.5)
    assert {2, 7} <= rows
    rows.clear()
    generate(model, QUESTIONS[0], 12)
    assert not rows


def test_a_weight_that_supports_only_linear_is_multiplied_as_usual():
    class Quantized(torch.Tensor):
        def __matmul__(self, other):
            raise NotImplementedError

    layer, x = nn.Linear(6, 5), torch.randn(2, 6)
    expected, context = layer(x), few_rows(layer)
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Quantized))
    with context:
        assert_close(layer(x).as_subclass(torch.Tensor), expected)


def test_a_hooked_layer_still_compiles_whole():
    block, x = nn.Sequential(nn.Linear(6, 5), nn.ReLU()), torch.randn(2, 6)
    hook_linears(block.modules())
    assert_close(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))
