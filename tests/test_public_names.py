"""What users may rely on is documented, and what we rely on in other libraries is listed."""

import inspect

import pytest

import hf_latent
from hf_latent import LatentForCausalLM, LatentTrainer, data, evaluation, tracing
from hf_latent.model.batching_engine import CutAtLatents, LatentBatchingManager

METHODS = {
    LatentForCausalLM: "from_backbone from_pretrained save_pretrained push_to_hub forward generate score readout "
    "set_tokenizer add_adapters merge_adapters disable_adapter init_continuous_batching generate_batch",
    LatentTrainer: "train evaluate predict",
    hf_latent.ExitGate: "forward auxiliary_loss",
    hf_latent.PMPSLatentSupervisor: "forward",
    hf_latent.LossTerm: "prepare collate before_update count forward",
}
PUBLIC = [getattr(module, name) for module in (hf_latent, data, evaluation, tracing) for name in module.__all__]
PUBLIC = [one for one in PUBLIC if callable(one)]
PUBLIC += [getattr(kind, name) for kind, names in METHODS.items() for name in names.split()]
PRIVATE_OVERRIDES = {
    LatentTrainer: "_defer_fsdp_gradient_reduction _finish_current_push _get_grad_norm _load_best_model "
    "_load_from_checkpoint _load_optimizer_and_scheduler _save_checkpoint _save_optimizer_and_scheduler "
    "_track_num_input_tokens _wrap_model",
    LatentForCausalLM: "_supports_flash_attn _supports_flex_attn _supports_sdpa",
    LatentBatchingManager: "_generation_step",
    CutAtLatents: "_schedule_request",
}


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__qualname__)
def test_a_public_name_documents_its_arguments_and_result(public):
    text = public.__doc__
    if inspect.isclass(public):
        assert "Args:" in text or "Attributes:" in text
        return
    signature = inspect.signature(public)
    arguments = text.partition("Args:")[2].partition("Returns:")[0]
    assert [name for name in signature.parameters if name not in ("self", "args") and name not in arguments] == []
    assert ("Returns:" in text) == (signature.return_annotation is not None)


@pytest.mark.parametrize("kind", PRIVATE_OVERRIDES, ids=lambda kind: kind.__name__)
def test_the_private_names_that_we_override_still_exist_upstream_and_are_all_listed(kind):
    ours, theirs = set(), set()
    for base in kind.__mro__:
        names = {name for name in vars(base) if name.startswith("_") and not name.startswith("__")}
        (ours if base.__module__.startswith("hf_latent") else theirs).update(names)
    assert ours & theirs - {"_can_record_outputs", "_abc_impl"} == set(PRIVATE_OVERRIDES[kind].split())
