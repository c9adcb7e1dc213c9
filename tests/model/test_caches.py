"""A static cache, and a caller's cache that holds the start of the prompt."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig, DynamicCache

from ..helpers import (
    FAMILIES,
    QUESTIONS,
    UNUSUAL,
    assert_close,
    encode,
    generate,
    latent_model,
    logits_of,
    with_random_gates,
    with_random_halting,
    with_random_lora,
)

WAYS = [
    {},
    {"halt_threshold": 0.5},
    {"latent_iterations": 2},
    {"reasoning": "auto", "halt_threshold": 0.5, "min_confidence": 0.5},
]


@pytest.mark.parametrize("family", [*FAMILIES, "bloom", "llama4_text"])
def test_a_static_cache_gives_the_logits_of_a_dynamic_one(family):
    model = with_random_halting(family)
    for way in WAYS:
        static, dynamic = generate(model, cache_implementation="static", **way), generate(model, **way)
        assert_close(logits_of(static), logits_of(dynamic), 1e-3)
        assert_close(static.latent_states, dynamic.latent_states, 1e-3)


def test_a_static_cache_is_refused_on_a_hybrid_model():
    with pytest.raises(ValueError, match="static.*lfm2"):
        generate(latent_model("lfm2"), cache_implementation="static")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_a_step_is_one_graph_and_other_prompts_compile_nothing_new(family):
    torch.compiler.reset()
    model, graphs = with_random_lora(with_random_halting(family)), []
    config = CompileConfig(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    for questions, way in ((QUESTIONS, {}), (["4 + 4 ?"] * 4, {}), ([q + " 2 2" for q in QUESTIONS], WAYS[3])):
        compiled = generate(model, questions, cache_implementation="static", compile_config=config, **way)
        assert_close(logits_of(compiled), logits_of(generate(model, questions, **way)), 1e-3)
        assert len(graphs) == 2  # the latent step and the token step


def test_static_latents_never_read_a_value_back(monkeypatch):
    model, events = with_random_halting(), []
    # Until it is compiled, SDPA's own mask code looks at the padding.
    model.backbone.set_attn_implementation("eager")
    model.thinker.register_forward_hook(lambda *_: events.append("latent"))
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: events.append("wait") or tolist(tensor))

    class Waits(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if torch.Tag.data_dependent_output in func.tags or func is torch.ops.aten.nonzero.default:
                events.append("wait")
            return func(*args, **kwargs or {})

    between = {}
    for kind in ("static", "dynamic"):
        with Waits():
            generate(model, halt_threshold=0.5, cache_implementation=kind)
        between[kind] = " ".join(events).partition("latent")[2].rpartition("latent")[0].count("wait")
        events.clear()
    assert between["static"] == 0 < between["dynamic"]


def count_tokens(model):
    lengths = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, output: lengths.append(args[0].shape[1]))
    return lengths


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL])
def test_a_chat_reads_each_token_once_and_gets_the_logits_of_a_fresh_call(family):
    model = with_random_halting(family)
    cache, turns = DynamicCache(config=model.config), QUESTIONS
    for way in WAYS:
        expected, read = generate(model, turns, 2, **way), int(cache.get_seq_length())
        lengths, width = count_tokens(model), encode(model, turns).input_ids.shape[1]
        output = generate(model, turns, 2, cache=cache, **way)
        assert_close(logits_of(output), logits_of(expected), 2e-3)
        assert output.cache is cache and cache.get_seq_length() == width - 1 and lengths[0] == width - 1 - read
        turns = [turn + " 5 + 1 ?" for turn in turns]


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"early_exit": "verified"}, {"early_exit": "skip"}])
def test_a_cache_from_a_plain_forward_serves_many_questions(options):
    model, system = with_random_gates("llama", exit_threshold=0.3), "1 2 3 4 5"
    cache = model(**encode(model, system), use_cache=True).cache
    for question in QUESTIONS:
        expected = generate(model, f"{system} {question}", **options)
        assert_close(logits_of(generate(model, f"{system} {question}", cache=cache, **options)), logits_of(expected))


@pytest.mark.parametrize("first", [{}, {"reasoning": "explicit"}], ids=["latent", "explicit"])
@pytest.mark.parametrize("second", [{}, {"reasoning": "explicit"}], ids=["latent", "explicit"])
@pytest.mark.parametrize("edits", [False, True])
def test_a_turn_gets_the_logits_of_a_fresh_call_whichever_way_the_last_one_reasoned(first, second, edits):
    model = latent_model()
    cache, turns = (
        DynamicCache(config=model.config),
        [f"{'1 ' if edits else ''}{turn} 5 + 1 - 2 * 3 ?" for turn in QUESTIONS],
    )
    generate(model, cache=cache, **first)
    assert_close(
        logits_of(generate(model, turns, cache=cache, **second)), logits_of(generate(model, turns, **second)), 2e-3
    )


def test_the_cache_that_a_written_chain_returns_serves_its_continuation_and_any_other_prompt():
    model, explicit = latent_model(), {"reasoning": "explicit", "max_new_tokens": 4, "eos_token_id": None}
    first = model.generate(torch.tensor([[3, 4, 5]]), return_dict_in_generate=True, **explicit)
    lengths = count_tokens(model)
    assert model.generate(first.sequences, cache=first.cache, **explicit).equal(
        model.generate(first.sequences, **explicit)
    )
    other = torch.arange(3, 20)[None]
    assert lengths[0] == 1
    assert model.generate(other, cache=first.cache, **explicit).equal(model.generate(other, **explicit))


def test_a_cache_whose_written_chain_was_interrupted_is_refused_until_it_is_cropped():
    model = latent_model()
    cache = DynamicCache(config=model.config)
    with pytest.raises(ZeroDivisionError):
        generate(model, cache=cache, reasoning="explicit", logits_processor=[lambda ids, scores: 1 / 0])
    with pytest.raises(ValueError, match="interrupted"):
        generate(model, cache=cache)
    cache.crop(-cache.get_seq_length())
    for _ in range(2):
        assert_close(logits_of(generate(model, cache=cache)), logits_of(generate(model)), 2e-3)


def test_a_cache_that_is_no_prefix_is_refused():
    model = latent_model("mistral")
    spent, cache = generate(model, "4").cache, DynamicCache(config=model.config)
    for reasoning in ("latent", "explicit"):
        with pytest.raises(ValueError, match="holds latents"):
            generate(model, QUESTIONS[1] * 3, cache=spent, reasoning=reasoning)
    generate(model, QUESTIONS[1], cache=cache)
    with pytest.raises(ValueError, match="cannot be cut back"):
        generate(model, "2 " + QUESTIONS[1], cache=cache)
    with pytest.raises(ValueError, match="holds 1 sequences, but there are 4"):
        generate(model, cache=cache)
