"""`pmps_cases.json` holds inputs and outputs of the reference implementation."""

import json
from pathlib import Path

import pytest
import torch

from hf_latent import PMPSLatentSupervisor

from ..helpers import assert_close

CASES = json.loads(Path(__file__).with_name("pmps_cases.json").read_text())


def supervisor(**options):
    torch.manual_seed(0)
    return PMPSLatentSupervisor(
        12, **{"feat_dim": 8, "hidden_mlp": 10, "num_prototypes": 5, "position_bias_strength": 5.0, **options}
    )


def inputs():
    generator = torch.Generator().manual_seed(1)
    mask = torch.arange(7) < torch.tensor([[7], [4], [3]])
    return torch.randn(3, 4, 12, generator=generator).requires_grad_(), torch.randn(3, 7, 12, generator=generator), mask


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_matches_the_reference_with_gradients(case):
    module = PMPSLatentSupervisor(**case["options"]).train(case["training"])
    module.load_state_dict({name: torch.tensor(value) for name, value in case["state_dict"].items()})
    latents = torch.tensor(case["latent_hidden"], requires_grad=True)
    masks = [None if case[name] is None else torch.tensor(case[name]) for name in ("latent_mask", "cot_mask")]
    loss, stats = module(latents, torch.tensor(case["cot_hidden"]), *masks)
    loss.backward()
    assert {name: value.item() for name, value in {"loss": loss, **stats}.items()} == pytest.approx(
        case["expected"], abs=1e-3
    )
    torch.testing.assert_close(latents.grad, torch.tensor(case["latent_grad"]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("filler", [1e4, float("nan")])
def test_pad_values_change_nothing(filler):
    latents, cot, mask = inputs()
    assert_close(
        supervisor()(latents, cot.masked_fill(~mask[..., None], filler), None, mask),
        supervisor()(latents, cot, None, mask),
        0,
    )


def test_left_padding_equals_right_padding():
    latents, cot, mask = inputs()
    moved = [
        torch.stack([row.roll(int((~valid).sum()), 0) for row, valid in zip(x, mask, strict=True)]) for x in (cot, mask)
    ]
    assert_close(supervisor()(latents, moved[0], None, moved[1]), supervisor()(latents, cot, None, mask))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("epsilon", [0.05, 0.01, 0.001])
def test_low_precision_and_small_epsilon_give_the_fp32_result_with_position_bias(dtype, epsilon):
    latents, cot, mask = inputs()
    expected = supervisor(epsilon=epsilon)(latents.to(dtype).float(), cot.to(dtype).float(), None, mask)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        result = supervisor(epsilon=epsilon)(latents.to(dtype), cot.to(dtype), None, mask)
    result[0].backward()
    assert_close(result, expected, 0)
    assert latents.grad.isfinite().all()
    assert supervisor(epsilon=epsilon).to(dtype)(latents.to(dtype), cot.to(dtype), None, mask)[0].isfinite()


@pytest.mark.parametrize("scope", ["batch", "sample"])
def test_a_row_with_an_empty_chain_counts_for_nothing(scope):
    latents, cot, mask = inputs()
    mask[1] = False
    result = supervisor(sinkhorn_scope=scope)(latents, cot, None, mask)
    assert_close(result, supervisor(sinkhorn_scope=scope)(latents[::2], cot[::2], None, mask[::2]))
    result[0].backward()
    assert not latents.grad[1].any() and latents.grad[0].any()


@pytest.mark.parametrize("width", [0, 7])
def test_an_all_empty_batch_gives_zeros_and_stays_in_the_graph(width):
    (latents, cot, mask), module = inputs(), supervisor()
    loss, stats = module(latents, cot[:, :width], None, torch.zeros_like(mask[:, :width]))
    loss.backward()
    assert loss == 0 and not any(stats.values())
    assert not any(weight.grad.any() for weight in (latents, *module.parameters()))
    assert (module.projector[1].running_var == 1).all()


def test_one_latent_in_a_batch_of_one_works():
    latents, cot, _ = inputs()
    loss, stats = supervisor()(latents[:1, :1], cot[:1])
    assert loss > 0 and all(value.isfinite() for value in stats.values())


def test_the_length_of_the_prototypes_does_not_matter():
    (latents, cot, _), scaled = inputs(), supervisor()
    scaled.prototypes.weight.data *= torch.arange(1, 6)[:, None]
    assert_close(scaled(latents, cot), supervisor()(latents, cot))


def test_the_number_of_operations_does_not_grow_with_the_rows():
    def operations(copies):
        latents, cot, mask = (x.detach().repeat_interleave(copies, 0) for x in inputs())
        names = []

        class Count(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                names.append(func.__name__)
                return func(*args, **kwargs or {})

        module = supervisor()
        with Count():
            module(latents, cot, None, mask)
        return names

    assert operations(1) == operations(5)
    assert not {"item", "tolist", "__bool__"} & set(operations(1))


def test_running_statistics_follow_torchs_batch_norm():
    (latents, cot, _), module = inputs(), supervisor()
    stock = torch.nn.BatchNorm1d(10)
    for hidden in (cot, latents):
        stock(module.projector[0](hidden.flatten(0, 1)))
    module(latents, cot)
    assert_close(
        (module.projector[1].running_mean, module.projector[1].running_var), (stock.running_mean, stock.running_var)
    )


@pytest.mark.parametrize(
    ("direction", "name", "moves"),
    [
        ("cot_to_latent", "pmps_loss_c2l", (True, False)),
        ("latent_to_cot", "pmps_loss_l2c", (False, True)),
        ("both", "pmps_loss", (True, True)),
    ],
)
def test_each_direction_returns_its_loss_and_moves_its_side(direction, name, moves):
    latents, cot, mask = inputs()
    loss, stats = supervisor(direction=direction)(latents, cot.requires_grad_(), None, mask)
    loss.backward()
    assert loss == stats[name]
    assert (latents.grad is not None, cot.grad is not None) == moves


def test_the_override_replaces_the_position_bias():
    latents, cot, _ = inputs()
    assert_close(
        supervisor()(latents, cot, position_bias_strength_override=0.0),
        supervisor(position_bias_strength=0.0)(latents, cot),
        0,
    )
