"""`generate`, `score` and `predict` with readable latents."""

import math
from collections import Counter
from itertools import chain

import pytest
import torch
from transformers import (
    ByT5Tokenizer,
    DynamicCache,
    EosTokenCriteria,
    LlamaTokenizer,
    MaxTimeCriteria,
    StoppingCriteriaList,
)

from hf_latent.evaluation import predict, predict_controls
from hf_latent.evaluation.timing import count_passes
from hf_latent.model.backbone.decoder import IncrementalDecoder
from hf_latent.model.backbone.structure import decoder_layers, has_only_attention
from hf_latent.model.readable.text import read_thoughts

from ..helpers import (
    FAMILIES,
    QUESTIONS,
    RECURRENT,
    UNUSUAL,
    assert_close,
    encode,
    generate,
    latent_model,
    logits_of,
    run_outside,
    tokenizer,
)
from .models import CODE, ROWS, decoder_after, fed, greedy_chunks, listed, new_model, random_model, whole_pass

PROMPTS = [row["prompt"] for row in ROWS]
OTHERS = sorted({*FAMILIES, *UNUSUAL, "falcon_h1"} - {"llama"})


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL, "falcon_h1"])
@torch.no_grad()
def test_a_batch_thinks_as_the_reference_and_the_encoding_of_its_thoughts_gives_the_answers_logits(family):
    base = FAMILIES["llama"] | RECURRENT if family == "falcon_h1" else None
    model = random_model(model=new_model(family, base))
    output = generate(model)
    thoughts = listed(output.thought_ids)
    for question, chunks, logits, tokens in zip(QUESTIONS, thoughts, logits_of(output), output.sequences, strict=True):
        prompt = model.tokenizer(question).input_ids
        assert chunks == greedy_chunks(model, prompt, 0.4)
        assert_close(logits, whole_pass(model, prompt, fed(model, chunks), tokens[-6:-1].tolist())[0][-6:], 1e-3)
    assert len(set(map(len, thoughts))) > 1 and len(set(map(len, chain(*thoughts)))) > 1


def test_thoughts_joined_are_the_chain_with_its_white_space(reader):
    predictions = predict(reader, PROMPTS)
    # This tokenizer begins every text with a space.
    assert ["".join(found.thoughts) for found in predictions] == [" " + "\n".join(row["steps"]) for row in ROWS]
    assert [(found.answer, found.cut_off) for found in predictions] == [(row["completion"], False) for row in ROWS]
    assert all(len(found.thoughts) == found.latents < found.thought_tokens / 2 for found in predictions)
    output = reader.generate(**encode(reader, PROMPTS), return_dict_in_generate=True)
    assert output.thoughts == [found.thoughts for found in predictions] and not output.ran_out.any()


def test_at_threshold_1_every_token_has_its_own_pass_and_the_reply_is_the_backbones_own(reader):
    written = predict(reader, PROMPTS, reasoning="explicit")
    for found, expected in zip(predict(reader, PROMPTS, chunk_threshold=1), written, strict=True):
        assert found.latents == found.thought_tokens and expected.text.endswith(found.text)
        assert expected.text.startswith("".join(found.thoughts))
        assert count_passes(reader.config, found) == len(expected.token_ids)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_character_whose_bytes_are_in_several_latents_stays_whole(size):
    cue, ids = (tokenizer()(text, add_special_tokens=False).input_ids for text in ("=>", CODE + "\n"))
    chunks = [(ids + cue)[start : start + size] for start in range(0, len(ids + cue), size)]
    thoughts = read_thoughts(tokenizer(), chunks, cue, [1])
    assert (
        "".join(thoughts) == " " + CODE
        and len(thoughts) == len(chunks)
        and thoughts[2] == tokenizer().decode(chunks[2])
    )


def test_thoughts_are_read_after_broken_bytes_and_with_a_tokenizer_in_python():
    words = ["<unk>", "<s>", "</s>", "▁a", "b", "<0x0A>", "<0xE6>", "<0xBC>"]
    llama = LlamaTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    chunks = [[3], [5], [6], [7], [4], [3], [4]]
    thoughts = read_thoughts(llama, chunks, [0], [2])
    assert "".join(thoughts) == llama.decode([*chain(*chunks)]) and thoughts[-2:] == [" a", "b"]
    ids = ByT5Tokenizer()("é!", add_special_tokens=False).input_ids
    assert read_thoughts(ByT5Tokenizer(), [[token] for token in ids], [0], [1]) == ["", "é", "!"]


def test_passes_are_counted_as_the_backbone_runs(reader):
    calls = []
    reader.backbone.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert count_passes(reader.config, predict(reader, PROMPTS[2:3])[0]) == len(calls)


def test_a_changed_thought_changes_the_answers_logits(reader):
    inputs = encode(reader, PROMPTS[1:2])
    output = reader.generate(**inputs, return_dict_in_generate=True, output_logits=True)
    answer, changed = output.sequences[:, inputs.input_ids.shape[1] :], output.thought_ids.clone()
    expected = logits_of(output).log_softmax(-1).gather(2, answer[..., None])[..., 0]
    assert_close(reader.score(inputs.input_ids, answer, thought_ids=output.thought_ids).logprobs, expected)
    changed[0, 0, 0] += 1
    assert (reader.score(inputs.input_ids, answer, thought_ids=changed).logprobs - expected).abs().max() > 1e-5
    zeroed = generate(reader, PROMPTS[1:2], latent_hook=lambda step, z: 0 * z)
    assert (zeroed.logits[0] - output.logits[0]).abs().max() > 0.05
    scored = reader.score(inputs.input_ids, zeroed.sequences[:, -6:], latent_hook=lambda step, z: 0 * z)
    assert_close(scored.logprobs, logits_of(zeroed).log_softmax(-1).amax(-1))


@pytest.mark.slow
def test_score_and_its_gradients_equal_the_reference_on_sampled_chains():
    model = random_model()
    inputs, answers = encode(model), torch.tensor([[5, 6, 7]] * 4)
    torch.manual_seed(0)
    thought_ids = generate(model, do_sample=True, top_k=0, chunk_threshold=0.2).thought_ids
    mask = torch.tensor([[1, 1, 1], [0, 1, 1], [1, 0, 0], [1, 1, 0]])
    found = model.score(inputs.input_ids, answers, inputs.attention_mask, mask, thought_ids)
    weights = [weight for name, weight in model.named_parameters() if name.startswith(("codec.", "backbone."))]
    weights, total = [weight for weight in weights if weight.requires_grad], 0
    for row, (question, chunks) in enumerate(zip(QUESTIONS, listed(thought_ids), strict=True)):
        text, answer = model.tokenizer(question).input_ids, answers[row][mask[row].bool()]
        logits, states = whole_pass(model, text, fed(model, chunks), answer[:-1].tolist())
        expected = logits[-len(answer) :].log_softmax(-1).gather(1, answer[:, None])[:, 0]
        assert_close(found.logprobs[row][mask[row].bool()], expected)
        total += expected.sum()
        for index, chunk in enumerate(chunks):
            own = [logits[index].log_softmax(-1)[chunk[0]]]
            for end in range(1, len(chunk)):
                shares = decoder_after(model, states[index], text + chunk[:end], chunk[:end])
                own.append((shares[chunk[end]] / (1 - shares[None])).log().float())
            assert_close(found.thought_logprobs[row, index, : len(chunk)], torch.stack(own))
            text, total = text + chunk, total + sum(own)
    ours = torch.autograd.grad(found.logprobs.sum() + found.thought_logprobs.sum(), weights, materialize_grads=True)
    assert_close(ours, torch.autograd.grad(total, weights, materialize_grads=True), 2e-3)
    assert thought_ids.shape[2] > 2


@pytest.mark.slow
def test_chains_are_sampled_as_often_as_score_says_and_a_seed_repeats_them():
    model, options = random_model(), {"do_sample": True, "top_k": 0, "num_latent_steps": 1, "chunk_threshold": 0.2}
    with torch.no_grad():
        model.backbone.lm_head.weight.mul_(12)

    def sample(seed):
        torch.manual_seed(seed)
        return generate(model, QUESTIONS[:1], 1, num_return_sequences=3000, **options).thought_ids

    drawn = sample(0)
    assert torch.equal(drawn, sample(0)) and not torch.equal(drawn, sample(1))
    common = Counter(tuple(row[0]) for row in drawn.tolist()).most_common(6)
    prompt, ids = encode(model, QUESTIONS[:1] * 6).input_ids, torch.tensor([[chunk] for chunk, _ in common])
    shares = model.score(prompt, prompt[:, :1], thought_ids=ids).thought_logprobs.sum((1, 2)).exp()
    for share, (_, count) in zip(shares.tolist(), common, strict=True):
        assert count == pytest.approx(3000 * share, abs=3.5 * (3000 * share) ** 0.5) and count > 40
    # Some differ only in a token of the decoder's.
    assert len({chunk[0] for chunk, _ in common}) < 6


@pytest.mark.parametrize(
    ("family", "checkpointing"),
    [("llama", False), ("llama", True), *(pytest.param(name, False, marks=pytest.mark.slow) for name in OTHERS)],
)
def test_samples_of_one_prompt_read_it_once_and_get_their_own_logits_scores_and_gradients(family, checkpointing):
    model = random_model(model=new_model(family, FAMILIES["llama"] | RECURRENT if family == "falcon_h1" else None))
    if checkpointing:
        model.train().activation_checkpointing_enable()
    questions, rows = [QUESTIONS[index] for index in (2, 0, 2, 2, 0)], []
    decoder_layers(model.backbone)[0].register_forward_hook(lambda _, args, __: rows.append(len(args[0])))
    torch.manual_seed(0)
    output, inputs = generate(model, questions, do_sample=True, top_k=0), encode(model, questions)
    answers, read_by_generate = output.sequences[:, -6:], rows[0]
    rows.clear()
    found = model.score(inputs.input_ids, answers, inputs.attention_mask, thought_ids=output.thought_ids)
    assert (read_by_generate, rows[0]) == (2, 2 if has_only_attention(model.config) else 5)
    assert_close(found.logprobs, logits_of(output).log_softmax(-1).gather(2, answers[..., None])[..., 0], 1e-3)
    alone = [
        model.score(encode(model, [question]).input_ids, answer[None], thought_ids=ids[None])
        for question, answer, ids in zip(questions, answers, output.thought_ids, strict=True)
    ]
    assert_close(found.thought_logprobs, torch.cat([one.thought_logprobs for one in alone]), 1e-3)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    totals = (sum(one.logprobs.sum() + one.thought_logprobs.sum() for one in ones) for ones in ([found], alone))
    assert_close(*(torch.autograd.grad(total, weights, materialize_grads=True) for total in totals), 2e-3)
    assert not answers[0].equal(answers[2])


def test_without_thought_ids_score_thinks_as_generate_does(reader):
    inputs, output = encode(reader, PROMPTS), generate(reader, PROMPTS, 2, chunk_threshold=0.9)
    found = reader.score(inputs.input_ids, output.sequences[:, -2:], inputs.attention_mask, chunk_threshold=0.9)
    assert torch.equal(found.thought_ids, output.thought_ids) and found.is_greedy.all()
    for name in ("latents", "latent_states", "latent_counts"):
        assert_close(found[name], output[name])


def test_a_token_that_the_decoder_cannot_write_has_no_probability(reader):
    ids, (known, unknown) = encode(reader, ["3"]).input_ids, reader.tokenizer.convert_tokens_to_ids(["Ġ3", "Z"])
    found = reader.score(ids, ids, thought_ids=torch.tensor([[[known, unknown]]])).thought_logprobs[0, 0]
    assert found[0].isfinite() and found[1].isneginf()


@pytest.mark.parametrize("most", [0, 1])
def test_thoughts_that_run_out_are_followed_by_the_cue_and_reported(reader, most):
    (found,) = predict(reader, PROMPTS[2:3], num_latent_steps=most)
    assert (found.latents, found.cut_off) == (most, True)
    inputs, output = encode(reader, PROMPTS[2:3]), generate(reader, PROMPTS[2:3], 1, num_latent_steps=most)
    scored = reader.score(inputs.input_ids, output.sequences[:, -1:], thought_ids=output.thought_ids)
    assert_close(scored.logprobs[0, 0], output.logits[0].log_softmax(-1).max())


def test_thinking_and_the_answer_end_at_the_position_limit_in_a_batch_as_alone():
    model = random_model(model=new_model("gpt2", {"max_position_embeddings": 64}))
    prompts = ["3 " * size for size in (5, 53, 57, 61)]
    alone = [predict(model, [prompt], max_new_tokens=12)[0] for prompt in prompts]
    together = predict(model, prompts, max_new_tokens=12)
    assert [(one.token_ids, one.thoughts) for one in together] == [(one.token_ids, one.thoughts) for one in alone]
    assert len(alone[-1].token_ids) < 3 < len(alone[0].token_ids) and alone[-1].cut_off


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"early_exit": "verified", "exit_threshold": 0.0}],
    ids=str,
)
def test_the_answer_may_be_searched_or_drafted(reader, options):
    assert [found.answer for found in predict(reader, PROMPTS, 2, **options)] == [row["completion"] for row in ROWS]


def test_an_option_that_steers_the_answer_leaves_the_thoughts_alone_and_so_does_a_given_cache(reader):
    expected, cache = generate(reader, PROMPTS), DynamicCache(config=reader.config)
    banned = expected.thought_ids[:, 0, 0].tolist()
    assert generate(reader, PROMPTS, suppress_tokens=banned, repetition_penalty=9.0).thoughts == expected.thoughts
    for _ in range(2):
        assert_close(logits_of(generate(reader, PROMPTS, cache=cache)), logits_of(expected))


@pytest.mark.slow
def test_the_controls_take_the_thoughts_away(reader):
    own, controls = predict(reader, ROWS, chunk_threshold=1), predict_controls(reader, ROWS, chunk_threshold=1)
    assert [found.latents for found in controls["fewer_latents"]] == [found.latents // 2 for found in own]
    assert not any(found.thoughts for found in controls["no_latents"])
    for name in ("other_latents", "noise"):
        assert [found.thoughts for found in controls[name]] != [found.thoughts for found in own]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_threshold": 1.5}, "chunk_threshold is 1.5, but must be between 0 and 1"),
        ({"chunk_threshold": "high"}, "must be between 0 and 1"),
        ({"halt_threshold": 0.5}, "cannot take halt_threshold"),
        ({"reasoning": "mixed"}, "cannot take reasoning='mixed'"),
        ({"latent_iterations": 2}, "cannot take latent_iterations"),
        ({"do_sample": True, "num_beams": 2}, "cannot be sampled in a beam search"),
        ({"cache_implementation": "static"}, "cannot be used with readable latents"),
    ],
    ids=str,
)
def test_what_readable_latents_cannot_honour_is_refused_by_name(reader, options, message):
    with pytest.raises(ValueError, match=message):
        generate(reader, **options)


def test_other_calls_that_would_be_wrong_are_refused(reader):
    ids = encode(reader, ["3"]).input_ids
    with pytest.raises(ValueError, match="no readable latents"):
        generate(latent_model(), chunk_threshold=0.5)
    with pytest.raises(ValueError, match="no readable latents"):
        latent_model().score(ids, ids, thought_ids=ids[None])
    with pytest.raises(ValueError, match="continuous batching cannot honour readable latents"):
        reader.generate_batch(ids.tolist())
    for bad in ([[3]], [[[-1, 3]]], [[[-1], [3]]], [[[10**6]]], [[[3] * 17]]):
        with pytest.raises(ValueError, match="thought_ids"):
            reader.score(ids, ids, thought_ids=torch.tensor(bad))


@pytest.mark.slow
def test_the_shipped_code_thinks_without_the_package(checkpoint, reader, tmp_path):
    script = """
from transformers import AutoModel
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
output = model.generate(**model.tokenizer(sys.argv[2], return_tensors="pt"), return_dict_in_generate=True)
print(json.dumps([output.thoughts, output.sequences.tolist()]))
"""
    expected = reader.generate(**encode(reader, PROMPTS[2:3]), return_dict_in_generate=True)
    assert run_outside(script, checkpoint, PROMPTS[2], cwd=tmp_path) == [expected.thoughts, expected.sequences.tolist()]


def test_a_model_in_16_bits_thinks_and_scores(reader):
    inputs, model = encode(reader, PROMPTS[1:2]), reader.to(torch.bfloat16)
    output = model.generate(**inputs, return_dict_in_generate=True)
    assert "".join(output.thoughts[0]).strip() == "\n".join(ROWS[1]["steps"])
    assert model.score(inputs.input_ids, output.sequences[:, inputs.input_ids.shape[1] :]).is_greedy.all()


def test_a_row_that_has_come_to_its_cue_takes_no_more_passes_while_others_think(reader):
    widths = []
    reader.backbone.model.layers[0].mlp.register_forward_hook(lambda _, args, __: widths.append(len(args[0])))
    counts = generate(reader, PROMPTS, 1, chunk_threshold=1).latent_counts
    assert sum(widths[1:]) == counts.sum() < len(PROMPTS) * counts.max()


@pytest.mark.parametrize("has_own_eos", [False, True])
def test_a_row_takes_no_more_passes_after_the_eos_that_ends_it_and_the_others_answer_as_before(has_own_eos):
    model, widths = random_model(), []
    whole = generate(model).sequences[:, -6:]
    eos = next(token for token in whole[:, 1].tolist() if token not in whole[-1])
    criteria = StoppingCriteriaList(
        [EosTokenCriteria(model.config.vocab_size) if has_own_eos else MaxTimeCriteria(600)]
    )
    model.backbone.model.layers[0].mlp.register_forward_hook(lambda _, args, __: widths.append(len(args[0])))
    found = generate(model, eos_token_id=eos, stopping_criteria=criteria).sequences[:, -6:]
    is_written = ((whole == eos).cumsum(1) - (whole == eos).long() == 0) | has_own_eos
    assert found[is_written].equal(whole[is_written]) and widths[-5:] == is_written[:, 1:].sum(0).tolist()


def test_rows_that_end_at_many_lengths_rejoin_with_their_own_pasts_in_few_copies(monkeypatch):
    model, copied, restore = random_model(), [], IncrementalDecoder.restore_rows
    monkeypatch.setattr(IncrementalDecoder, "restore_rows", lambda *args: copied.append(len(args[2])) or restore(*args))
    torch.manual_seed(0)
    inputs, options = encode(model, QUESTIONS * 8), {"do_sample": True, "top_k": 0, "num_latent_steps": 150}
    output = model.generate(**inputs, **options, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    parts = len(set(output.latent_counts.tolist()))
    assert parts > 10 and sum(copied) <= 32 * math.ceil(math.log2(parts))
    for question, chunks, logits in zip(QUESTIONS * 8, listed(output.thought_ids), logits_of(output), strict=True):
        assert_close(
            logits, whole_pass(model, model.tokenizer(question).input_ids, fed(model, chunks), [])[0][-1:], 1e-3
        )


def test_thoughts_count_in_the_confidence_by_their_least_likely_token(reader):
    inputs = encode(reader, ["6 6", "1 + 3 ?", "2 * 2 * 2 ?"])
    output = reader.generate(**inputs, max_new_tokens=1, chunk_threshold=0.3, return_dict_in_generate=True)
    answers = output.sequences[:, -1:]
    scored = reader.score(inputs.input_ids, answers, inputs.attention_mask, thought_ids=output.thought_ids)
    expected = (scored.thought_logprobs.flatten(1).amin(1) + scored.logprobs.sum(1)).exp() * ~output.ran_out
    assert (output.thought_ids[..., 1:] >= 0).any() and ((expected > 0) & (expected < 0.9)).any()
    # `score` leaves out the share that the decoder gives to tokens which it cannot write, as sampling does.
    assert_close(output.confidence, expected.detach(), 2e-3)


def test_under_auto_thoughts_of_low_confidence_give_way_to_the_written_chain(reader):
    questions = [ROWS[0]["prompt"], "2 * 2 * 2 ?"]
    latent, chain = (predict(reader, questions, reasoning=way) for way in ("latent", "explicit"))
    kept, written = predict(reader, questions, reasoning="auto", min_confidence=sum(x.confidence for x in latent) / 2)
    assert (kept.used_chain, kept.thoughts, kept.token_ids) == (False, latent[0].thoughts, latent[0].token_ids)
    assert (written.used_chain, written.thoughts, written.token_ids) == (True, [], chain[1].token_ids)
