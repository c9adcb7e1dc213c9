"""`hf-latent serve`, through the official client."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import psutil
import pytest

from hf_latent import LatentForCausalLM
from hf_latent.evaluation import predict

from ..helpers import doubts, free_port, listening
from .models import CHATS, ROWS
from .test_llama_cpp import export

pytestmark = pytest.mark.engines


@contextmanager
def served(checkpoint, folder):
    assert export(checkpoint, folder / "small") == 0
    port = free_port()
    command = [sys.executable, "-m", "hf_latent", "serve", folder / "small", "--port", port]
    with listening(
        command, port, folder / "serve.log", {"HF_LATENT_API_KEY": "secret", "MODEL_ALIAS": "x", "CACHE": "x"}
    ) as url:
        yield openai.OpenAI(base_url=url, api_key="secret", max_retries=0, timeout=60, _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(talker, tmp_path_factory):
    with served(talker, tmp_path_factory.mktemp("served")) as client:
        yield client


def chat(client, question, **options):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": question}], **options)


def ask(client, question, **options):
    """Content, reasoning, reason and tokens, which must be the same streamed and not."""
    whole = chat(client, question, **options)
    *chunks, last = chat(client, question, stream=True, stream_options={"include_usage": True}, **options)
    (choice,), keys = whole.choices, ("content", "reasoning_content")
    texts = [getattr(choice.message, key, "") for key in keys]
    assert ["".join(getattr(chunk.choices[0].delta, key, "") for chunk in chunks) for key in keys] == texts
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [choice.finish_reason]
    assert chunks[-1].choices[0].model_extra == pytest.approx(choice.model_extra)
    assert (last.choices, last.usage) == ([], whole.usage)
    return *texts, choice.finish_reason, whole.usage.completion_tokens


def lines(text):
    return [line.strip() for line in text.splitlines()]


def assert_answers_alone(client, checkpoint):
    model = LatentForCausalLM.from_pretrained(checkpoint)
    layout, expected = model.config.reply_layout(), predict(model, ROWS)
    for row, found in zip(ROWS, expected, strict=True):
        tags = len(layout.opener) + (0 if found.used_chain else len(layout.closer))
        content, chain, *end = ask(client, row["prompt"])
        assert (content, *end) == (row["completion"], "stop", len(found.token_ids) - tags)
        assert chain in found.text and lines(chain) == row["steps"] * found.used_chain
        fields = chat(client, row["prompt"]).choices[0].model_extra
        assert (fields["confidence"], fields["unsure"], fields["unfamiliar_reason"]) == doubts(found)
    assert chat(client, "6 " * 30).choices[0].unfamiliar is True
    assert {found.used_chain for found in expected} == {True, False}
    written = ask(client, ROWS[1]["prompt"], extra_body={"reasoning": "explicit"}, stop="\n")
    assert (written[0], lines(written[1]), written[2]) == (ROWS[1]["completion"], ROWS[1]["steps"], "stop")
    assert ask(client, ROWS[1]["prompt"], extra_body={"reasoning": "explicit"}, max_tokens=6)[::2] == ("", "length")


def test_content_is_the_answer_alone_also_after_a_chain(client, talker):
    assert_answers_alone(client, talker)


def test_a_thinking_models_tags_are_in_no_part_of_its_reply(thinker, tmp_path):
    with served(thinker, tmp_path) as client:
        assert_answers_alone(client, thinker)


@pytest.mark.parametrize("reasoning", ["latent", "explicit"])
def test_an_ordinary_reply_is_content_with_its_characters_whole(client, reasoning):
    assert ask(client, "hi", extra_body={"reasoning": reasoning})[:3] == (
        CHATS[0]["messages"][1]["content"],
        "",
        "stop",
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_tokens": 5}, ("2 3 4 5", "stop", 5)),
        ({"max_tokens": 4}, ("2 3 4 5", "length", 4)),
        ({"max_completion_tokens": 2}, ("2 3", "length", 2)),
        ({"stop": ["x", " 3 4"]}, ("2", "stop", 3)),
        ({"stop": "5 6"}, ("2 3 4 5", "stop", 5)),
        ({"temperature": 30, "extra_body": {"top_k": 1}}, ("2 3 4 5", "stop", 5)),
        ({"temperature": 1e-37}, ("2 3 4 5", "stop", 5)),
        ({"tools": None, "store": False, "metadata": {"a": "b"}, "stop": [], "n": 1}, ("2 3 4 5", "stop", 5)),
        ({"logit_bias": {"1": 100}, "temperature": None}, ("", "stop", 1)),
    ],
    ids=str,
)
def test_limits_and_stops_end_a_reply_for_the_reason_that_it_gives(client, options, expected):
    options = options | {"extra_body": {"reasoning": "latent"} | options.get("extra_body", {})}
    content, _, reason, tokens = ask(client, ROWS[0]["prompt"], **options)
    assert (content, reason, tokens) == expected


def test_a_temperature_samples_and_a_seed_repeats(client):
    hot = {"temperature": 30, "max_tokens": 4, "extra_body": {"reasoning": "latent"}}
    assert len({ask(client, "hi", seed=seed, **hot) for seed in range(4)}) == 4
    assert len({chat(client, "hi", **hot).choices[0].message.content for _ in range(4)}) > 1


def test_a_completion_is_the_text_of_generate(client):
    # The client's own schema has no place for a streamed completion that is not finished yet.
    client = openai.OpenAI(base_url=client.base_url, api_key="secret")
    options = {"model": "any", "prompt": ROWS[0]["prompt"], "extra_body": {"reasoning": "latent"}}
    whole, chunks = client.completions.create(**options), client.completions.create(stream=True, **options)
    assert whole.choices[0].text.strip() == "2 3 4 5" and whole.usage.prompt_tokens == 5
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 17}, "n: "),
        ({"stop": "x" * 257}, "stop"),
        ({"store": True}, "store is not supported"),
        ({"reasoning_effort": "high"}, "reasoning_effort is not supported"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"stop": [""]}, "stop"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "cannot be enforced"),
        ({"tool_choice": "required"}, "no such function"),
        ({"logit_bias": {"100000": 1}}, "logit_bias"),
        ({"messages": [{"role": "user", "content": "3 " * 200}]}, "shorten the prompt"),
        ({"messages": [{"role": "user", "content": "3"}, {"role": "assistant", "content": "So"}]}, "prefilled"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, options, message, stream):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(
            **{"model": "any", "messages": [{"role": "user", "content": "3"}]} | options, stream=stream
        )


@pytest.mark.parametrize(
    ("body", "content_type", "status", "message"),
    [
        (b'{"model":', "application/json", 400, "the body is not JSON"),
        (b'{"model": "\xff"}', "application/json", 400, "the body is not JSON"),
        (b'{"prompt": "\\ud83d"}', "application/json", 400, "the body is not JSON"),
        (b'{"prompt": "' + b"3 " * 10**6 + b'"}', "application/json", 413, "shorten the prompt"),
        (b"[]", "application/json; charset=utf-8", 400, "valid dictionary"),
        (b'{"prompt": "3"}', "application/x-www-form-urlencoded", 415, "Content-Type: application/json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_body_that_is_no_json_object_is_the_clients_error(client, body, content_type, status, message):
    headers = {"Authorization": "Bearer secret", "Content-Type": content_type}
    with pytest.raises(HTTPError) as refusal:
        urlopen(Request(f"{client.base_url}completions", body, headers), timeout=60)
    assert refusal.value.code == status and message in json.load(refusal.value)["error"]["message"]


def server_process(client):
    port = str(client.base_url.port)
    return next(child for child in psutil.Process().children() if child.cmdline()[-1:] == [port])


def test_it_listens_on_loopback_asks_for_its_key_and_has_no_other_routes(client):
    assert {link.laddr.ip for link in server_process(client).net_connections() if link.status == "LISTEN"} == {
        "127.0.0.1"
    }
    assert [model.id for model in client.models.list()] == ["small"]
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="wrong"), "hi")
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="any", input="hi")


def test_it_tells_its_health_without_a_key_and_refuses_web_pages(client):
    assert json.load(urlopen(str(client.base_url).replace("v1/", "health"), timeout=60)) == {"status": "ok"}
    with pytest.raises(openai.PermissionDeniedError, match="web pages") as refusal:
        chat(client, "hi", extra_headers={"Origin": "https://example.org"})
    assert "access-control-allow-origin" not in refusal.value.response.headers


def test_500_requests_from_8_clients_with_disconnects_are_right_and_leave_memory_flat(client):
    def request(number):
        row, kind = ROWS[number % 2], random.Random(number).random()
        if kind < 0.05:
            with suppress(openai.APITimeoutError):
                chat(client, row["prompt"], timeout=0.005)
        elif kind < 0.15:
            with chat(client, row["prompt"], stream=True, temperature=30, max_tokens=100) as stream:
                next(stream), next(stream)
        elif kind < 0.6:
            chunks = chat(client, row["prompt"], stream=True)
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == row["completion"]
        else:
            assert chat(client, row["prompt"]).choices[0].message.content == row["completion"]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(request, range(100)))
        before = server_process(client).memory_info().rss
        list(pool.map(request, range(100, 600)))
    growth = server_process(client).memory_info().rss - before
    print(f"memory grew by {growth / 1e6:.1f} MB from {before / 1e6:.0f}")
    assert growth < 8e6
