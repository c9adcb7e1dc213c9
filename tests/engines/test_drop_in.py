"""What programs ask of a hosted model, through the official client: the same requests on both servers."""

import json
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import torch

from hf_latent import LatentForCausalLM
from hf_latent.data import as_examples
from hf_latent.evaluation import predict

from ..helpers import free_port, listening, logits_of, tokenizer, trainer_for
from . import test_server, test_vllm
from .models import engine_backbone

pytestmark = pytest.mark.engines
PARCEL = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARCEL}} for name in ("track", "stop")]
CALL = {"type": "function", "function": {"name": "track", "arguments": {"id": 5}}}


def turn(role, content, reasoning=None, **others):
    return {"role": role, "content": content, "reasoning_content": reasoning, **others}


LOG = [
    [turn("user", "1 + 1 ?"), turn("assistant", '{"sum": 2}', "1 + 1 = 2")],
    [turn("user", "3 + 1 ?"), turn("assistant", "4 4", "The answer is:\n3 + 1 = 4")],
    [
        turn("user", "a 5 ?"),
        turn("assistant", "", "a 5", tool_calls=[CALL]),
        turn("tool", "b"),
        turn("assistant", "b é", "a b"),
    ],
]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """It knows `LOG` by heart."""
    backbone = engine_backbone("llama", initializer_range=0.05, max_position_embeddings=256)
    rows = as_examples([{"messages": messages, "tools": TOOLS} for messages in LOG])
    options = {"max_steps": 400, "learning_rate": 4e-3, "written_chain_interval": 2, "halt_weight": 0, "gate_weight": 0}
    model, folder = LatentForCausalLM.from_backbone(backbone, tokenizer()), tmp_path_factory.mktemp("agent")
    trainer = trainer_for(model, folder, rows, latent_training="teacher_forced", **options)
    trainer.train(), trainer.save_model()
    assert [found.answer for found in predict(model, rows)] == list(rows["completion"]) and len(rows) == 4
    return folder


@pytest.fixture(scope="module")
def ours(agent, tmp_path_factory):
    with test_server.served(agent, tmp_path_factory.mktemp("ours")) as client:
        yield client


@pytest.fixture(scope="module")
def vllm(agent, tmp_path_factory):
    folder, port, python = (
        test_vllm.export(agent, tmp_path_factory.mktemp("vllm") / "any"),
        free_port(),
        test_vllm.PYTHON,
    )
    command = [python, Path(python).with_name("vllm"), "serve", folder, "--host", "127.0.0.1", "--port", port]
    command += ["--served-model-name", "any", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with listening([*command, *test_vllm.FLAGS], port, folder.with_name("log"), test_vllm.ENVIRONMENT, 600) as url:
        yield openai.OpenAI(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture(params=["ours", "vllm"])
def client(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streams(request):
    return request.param


def ask(client, streams, messages, **options):
    """The choices, which for a stream the client itself has put together."""
    options |= {"model": "any", "messages": [turn("user", messages)] if isinstance(messages, str) else messages}
    if not streams:
        has_class = isinstance(options.get("response_format"), type)
        return (client.chat.completions.parse if has_class else client.chat.completions.create)(**options).choices
    with client.chat.completions.stream(**options) as stream:
        return stream.get_final_completion().choices


class Sum(pydantic.BaseModel):
    sum: int


class Unlearnt(pydantic.BaseModel):
    colour: Literal["red", "blue"]


def test_parse_gives_the_learnt_answer_and_holds_any_other_to_its_schema(client, streams):
    assert ask(client, streams, "1 + 1 ?", response_format=Sum)[0].message.parsed == Sum(sum=2)
    (choice,) = ask(client, streams, "1 + 1 ?", response_format={"type": "json_object"})
    assert json.loads(choice.message.content) == {"sum": 2}
    # Token 1 is the EOS, and the others are white space, of which a model that is lost would write much.
    spaces = {str(token): -100 for text, token in tokenizer().get_vocab().items() if not text.strip("ĠĊĉč")}
    (choice,) = ask(client, streams, "3 + 1 ?", response_format=Unlearnt, logit_bias=spaces, max_tokens=60)
    assert isinstance(choice.message.parsed, Unlearnt)


def test_a_tool_is_called_and_its_result_is_answered(client, streams):
    (choice,) = ask(client, streams, "a 5 ?", tools=TOOLS)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
        "tool_calls",
        "track",
        {"id": 5},
    )
    assert not (choice.message.content or "").strip()
    function = {"name": "track", "arguments": call.function.arguments}
    called = {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
    messages = [turn("user", "a 5 ?"), called, turn("tool", "b", tool_call_id=call.id)]
    (choice,) = ask(client, streams, messages, tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == ("b é", "stop") and not choice.message.tool_calls


def test_tool_choice_forces_a_call_that_the_model_would_not_make(ours, streams):
    named = {"type": "function", "function": {"name": "stop"}}
    (choice,) = ask(ours, streams, "a 5 ?", tools=TOOLS, tool_choice=named, max_tokens=150)
    assert [call.function.name for call in choice.message.tool_calls] == ["stop"]
    bare = [{"type": "function", "function": {"name": "wait"}}]
    (choice,) = ask(
        ours, streams, "3 + 1 ?", tools=bare, tool_choice="required", parallel_tool_calls=False, max_tokens=150
    )
    assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == [("wait", "{}")]
    assert not ask(ours, streams, "a 5 ?", tools=TOOLS, tool_choice="none")[0].message.tool_calls


def test_logprobs_are_the_models_own(client, agent, streams):
    model, (choice,) = (
        LatentForCausalLM.from_pretrained(agent),
        ask(client, streams, "1 + 1 ?", logprobs=True, top_logprobs=3),
    )
    prompt = model.tokenizer("1 + 1 ?", return_tensors="pt")
    logits = logits_of(model.generate(**prompt, return_dict_in_generate=True, output_logits=True))[0]
    # vLLM also lists the EOS.
    entries = choice.logprobs.content[: len(logits) - 1]
    found = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
    torch.testing.assert_close(found, logits[:-1].log_softmax(-1).topk(3).values, atol=0.02, rtol=0)
    assert [entry.logprob for entry in entries] == pytest.approx(found[:, 0].tolist())
    assert bytes(byte for entry in entries for byte in entry.bytes).decode().strip() == '{"sum": 2}'


def test_n_gives_that_many_replies(client, streams):
    cold = ask(client, streams, "3 + 1 ?", n=2, temperature=0.05, seed=0)
    assert [choice.message.content for choice in cold] == ["4 4"] * 2
    hot = {"n": 3, "temperature": 2, "seed": 1, "max_tokens": 4, "extra_body": {"top_k": -1}, "model": "any"}
    first, again = (client.chat.completions.create(messages=[turn("user", "h ?")], **hot).choices for _ in range(2))
    assert [one.message.content for one in first] == [one.message.content for one in again]
    assert len({one.message.content for one in first}) > 1 and [one.index for one in first] == [0, 1, 2]


def test_n_greedy_replies_are_alike_on_our_server_and_refused_by_vllm_as_for_any_model(ours, vllm, streams):
    assert [choice.message.content for choice in ask(ours, streams, "3 + 1 ?", n=2)] == ["4 4"] * 2
    with pytest.raises(openai.BadRequestError, match="n must be 1 when using greedy"):
        ask(vllm, streams, "3 + 1 ?", n=2)


def test_a_field_that_is_null_or_changes_nothing_is_accepted(client):
    idle = {
        "tools": None,
        "top_logprobs": None,
        "reasoning_effort": None,
        "metadata": None,
        "store": False,
        "user": "a",
    }
    assert ask(client, False, "3 + 1 ?", **idle)[0].message.content == "4 4" and client.models.list().data[0].created


def test_after_a_written_chain_only_the_answer_is_content_constrained_and_scored(ours, agent, streams):
    explicit = {"extra_body": {"reasoning": "explicit"}}
    (choice,) = ask(ours, streams, "1 + 1 ?", response_format=Sum, logprobs=True, **explicit)
    assert (choice.message.parsed, choice.message.reasoning_content) == (Sum(sum=2), "1 + 1 = 2")
    assert "".join(entry.token for entry in choice.logprobs.content).strip() == '{"sum": 2}'
    (choice,) = ask(ours, streams, "3 + 1 ?", **explicit)
    (found,) = predict(LatentForCausalLM.from_pretrained(agent), ["3 + 1 ?"], reasoning="explicit")
    assert choice.message.content == found.answer == "4 4" and found.text.count("The answer is:") == 2


def test_a_characters_bytes_and_a_stop_string_keep_the_logprobs_in_step_with_the_content(ours, streams):
    called = {"role": "assistant", "tool_calls": [CALL]}
    for stop, expected in (([], "b é"), (["é"], "b ")):
        (choice,) = ask(ours, streams, [turn("user", "a 5 ?"), called, turn("tool", "b")], logprobs=True, stop=stop)
        spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode()
        assert spelt.lstrip() == choice.message.content == expected


def test_a_completion_has_logprobs_in_their_older_form(ours):
    (choice,) = ours.completions.create(model="any", prompt="3 + 1 ?", logprobs=2).choices
    assert "".join(choice.logprobs.tokens).strip() == choice.text.strip() == "4 4"
    assert [max(top.values()) for top in choice.logprobs.top_logprobs] == choice.logprobs.token_logprobs
