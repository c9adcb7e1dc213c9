"""What users may rely on is documented, and what we rely on in other libraries is listed."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import hf_latent
from hf_latent import LatentForCausalLM, LatentTrainer, data, evaluation, tracing
from hf_latent.model.batching.engine import LatentBatchingManager, LatentBoundaryScheduler
from hf_latent.model.batching.request import LatentRequest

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
# Each private name of another library that the source uses, under the class or module whose code must still have it.
ENGINE = "transformers.generation.continuous_batching"
PRIVATE_NAMES = {
    "transformers.Trainer": "_defer_fsdp_gradient_reduction _finish_current_push _get_grad_norm "
    "_internal_call "
    "_load_best_model _load_from_checkpoint _load_optimizer_and_scheduler _save_checkpoint _prepare_inputs "
    "_run_epoch _save_optimizer_and_scheduler _save_rng_state _save_scaler _track_num_input_tokens _wrap_model",
    "transformers.PreTrainedModel": "_from_auto _from_config _from_pipeline _supports_attention_backend "
    "_supports_flash_attn _supports_flex_attn _supports_sdpa",
    "transformers.PreTrainedConfig": "_attn_implementation",
    "transformers.GenerationMixin": "_prepare_generation_config _valid_auto_compile_criteria",
    "transformers.GenerationConfig": "_from_model_config _get_default_generation_params",
    "transformers.utils.hub": "_raise_exceptions_for_missing_entries",
    "transformers.ContinuousBatchingManager": "_cached_continuous_batching_manager _generation_step "
    "_build_cache_and_batch_processor _original_attn_impl _request_counter _request_lock _wake_up_loop",
    f"{ENGINE}.model_runner.ModelRunner": "_sample",
    f"{ENGINE}.scheduler.Scheduler": "_schedule_request",
    f"{ENGINE}.requests.RequestState": "_eos_token_ids _true_initial_tokens",
    "accelerate.hooks": "_hf_hook",
    "datasets.Dataset": "_fingerprint",
    "argparse": "_actions _format_args _get_values",
    "torch.nn.Module": "_modules",
    "torch": "_foreach_add_ _foreach_lerp_ _foreach_mul_ _dynamo",
}
# Those of vLLM, by file. `tests/engines/` checks them, where it is installed.
VLLM_NAMES = {
    "sampling_params.py": "_stop_token_ids_set",
    "v1/request.py": "_all_token_ids _block_hasher _output_token_ids",
    "v1/engine/output_processor.py": "_new_completion_output",
    "v1/core/sched/scheduler.py": "_preempt_request _refresh_queued_workload",
}
# These have an underscore, and are public; or they are the ends of names, or keys of our own.
NOT_PRIVATE = (
    "_asdict _fields _exit _replace _column _confidence _config _generated_rows _ids _per_second _preparation_time "
)
NOT_PRIVATE += "_mask _data_files _probability _checkpoint _runtime _threshold _weight _follows_latents _terse"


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


def private_names_in_the_source():
    """Those that are read or passed and that no code of ours defines, and those that a class of ours overrides."""
    used, own = set(), set()
    for path in Path(hf_latent.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                    own.add(name)
                case ast.Attribute(value=ast.Name("self"), attr=name, ctx=ast.Store()):
                    own.add(name)
                case ast.Attribute(attr=name) | ast.keyword(arg=name) | ast.alias(name=name) | ast.Constant(value=name):
                    used.add(str(name))
    inherited = set()
    for kind in (LatentTrainer, LatentForCausalLM, LatentBatchingManager, LatentBoundaryScheduler, LatentRequest):
        ours, theirs = (
            [base for base in kind.__mro__[:-1] if base.__module__.startswith("hf_latent") == is_ours]
            for is_ours in (True, False)
        )
        their_names = {name for base in theirs for name in vars(base)}
        their_names |= {name for base in theirs for name in re.findall(r"self\.(\w+)", inspect.getsource(base))}
        inherited |= their_names & set(re.findall(r"\w+", "".join(map(inspect.getsource, ours))))
    return {name for name in (used - own) | inherited if re.fullmatch(r"_[a-z]\w*", name)}


def test_every_private_name_of_another_library_that_the_source_uses_is_listed():
    listed = {name for names in (PRIVATE_NAMES | VLLM_NAMES).values() for name in names.split()}
    assert private_names_in_the_source() - set(NOT_PRIVATE.split()) == listed


def defined_names(owner):
    """Those that its code binds: as a function, an argument, a variable or an attribute, or by popping a keyword."""
    for node in ast.walk(ast.parse(inspect.getsource(owner))):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.arg(arg=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(attr=name, ctx=ast.Store())
            ):
                yield name
            case ast.Call(func=ast.Attribute(attr="pop"), args=[ast.Constant(value=name), *_]):
                yield name


@pytest.mark.parametrize("owner", PRIVATE_NAMES)
def test_the_private_names_that_we_use_are_still_defined_upstream(owner):
    found = pkgutil.resolve_name(owner)
    assert set(PRIVATE_NAMES[owner].split()) - {*defined_names(found), *dir(found)} == set()
