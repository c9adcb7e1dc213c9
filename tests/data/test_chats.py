import copy
import json

import pytest
from datasets import Dataset

from hf_latent.data import as_examples, chat_inputs, load_examples, load_prompts
from hf_latent.data.tool_calls import read_calls, show_calls

from ..helpers import tokenizer


def say(role, content, **rest):
    return {"role": role, "content": content, **rest}


def call(**arguments):
    return say("assistant", "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": arguments}}])


def tool_chat(**arguments):
    tools = [{"type": "function", "function": {"name": "f", "parameters": arguments}}]
    return {"messages": [say("user", "q"), call(**arguments), say("tool", "7"), say("assistant", "7")], "tools": tools}


def test_each_assistant_turn_is_a_row_whose_history_has_no_reasoning():
    messages = [
        say("system", "Be brief."),
        say("user", "One?"),
        say("assistant", "<think>\na\nb\n\nc\n</think>\n\n1"),
        say("user", "Two?"),
        say("assistant", "2", reasoning_content="d\ne"),
        say("user", [{"type": "text", "text": "Three?"}]),
        say("assistant", "3"),
    ]
    rows = as_examples([{"messages": messages}, {"messages": messages[1:3]}])
    assert rows[:3]["steps"] == [["a\nb\n", "c"], ["d", "e"], []]
    assert rows[:3]["completion"] == ["1", "2", "3"]
    history = [*messages[:2], say("assistant", "1"), messages[3], say("assistant", "2"), say("user", "Three?")]
    assert [chat_inputs(row) for row in rows][:3] == [(history[:n], None) for n in (2, 4, 6)]
    ids = rows[:]["conversation"]
    assert ids[0] == ids[1] == ids[2] != ids[3]


def test_tools_and_arguments_survive_storage_map_and_rereading(save):
    chats = [tool_chat(z=0.3, a=None, big=10**30), tool_chat(z="text", tiny=1e-12)]
    rows = load_examples(save("a.jsonl", "\n".join(map(json.dumps, chats))))
    expected = json.dumps([(chat["messages"][:end], chat["tools"]) for chat in chats for end in (1, 3)])
    for kept in (rows, rows.map(lambda row: row), as_examples(list(rows))):
        assert json.dumps([chat_inputs(row) for row in kept]) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_keys_that_arrow_filled_with_none_do_not_reach_the_template(stream):
    chats = [tool_chat(city="Oslo"), tool_chat(n=2)]
    source = Dataset.from_list(chats)
    rows = as_examples(source.to_iterable_dataset() if stream else source)
    assert [chat_inputs(row) for row in rows] == [
        (chat["messages"][:end], chat["tools"]) for chat in chats for end in (1, 3)
    ]
    assert set(rows.column_names) == {"prompt", "steps", "completion", "conversation", "tools"}


def test_turns_that_give_no_row_are_counted(caplog):
    greeting = [say("assistant", "Hi"), say("user", "q"), say("assistant", "1"), say("user", "Thanks")]
    assert len(as_examples([tool_chat(n=1), tool_chat(n=2), {"messages": greeting}])) == 5
    assert "row 3: an assistant turn that opens a chat" in caplog.text
    assert "row 3: the messages after" in caplog.text


def test_a_turn_that_reasons_and_calls_tools_is_a_row_whose_calls_read_back():
    odd, turn = {"text": "é </tool_call> The answer is 3", "n": [1]}, call(n=1)
    turn |= {"content": "<think>Ask.</think>Wait.", "tool_calls": turn["tool_calls"] + call(**odd)["tool_calls"]}
    (row,) = as_examples([{"messages": [say("user", "q"), turn]}])
    assert row["steps"] == ["Ask."]
    assert row["completion"].startswith('Wait.\n<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>\n')
    assert [one["arguments"] for one in read_calls(row["completion"])] == [{"n": 1}, odd]


def test_a_template_that_ignores_calls_shows_them_as_they_are_taught():
    words = copy.deepcopy(tokenizer())
    words.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    show_calls(words)
    calling, answering = as_examples([tool_chat(city="Åre <3", n=2)])
    shown = words.apply_chat_template(chat_inputs(answering)[0], tokenize=False)
    assert shown == f"[user]q[assistant]{calling['completion']}[tool]7"


def test_openai_arguments_as_text_become_dicts():
    chat = tool_chat(n=1)
    chat["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"n": 1}'
    chat["messages"][1]["content"] = None
    assert chat_inputs(as_examples([chat])[1])[0][1] == call(n=1)


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "s</think>1"}]},
        {"prompt": [say("user", "q")], "completion": [say("assistant", "1", thinking="s")]},
        {"prompt": [say("user", "q")], "steps": ["s"], "completion": "1"},
        {"messages": [say("user", "q")], "cot": "s", "answer": 1},
        {"prompt": "q", "messages": json.dumps([say("user", "q"), say("assistant", "<think>s</think>1")])},
    ],
)
def test_chat_dialects_give_the_same_row(row):
    example = as_examples([row])[0]
    assert (example["prompt"], example["steps"], example["completion"]) == ([say("user", "q")], ["s"], "1")


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ([say("assistant", "<think>cut off")], "never closed"),
        ([say("assistant", "<think>a</think>")], "no answer"),
        ([say("assistant", "<think>a</think>b<think>c</think>d")], "not one block"),
        ([say("assistant", "<think>a</think>1", reasoning_content="b")], "two different traces"),
        ([say("assistant", [{"type": "image"}])], "not text"),
        ([say("asistant", "1")], "message 2, the role 'asistant' is unknown"),
        ([], "no assistant turn"),
        ([say("user", " "), say("assistant", "1")], "user's text is empty"),
    ],
)
def test_a_chat_that_cannot_be_read_right_is_refused(rest, message):
    with pytest.raises(ValueError, match=message):
        as_examples([{"messages": [say("user", "q"), *rest]}])[0]


def test_an_unanswered_chat_is_a_prompt(save):
    rows = load_prompts(save("a.jsonl", json.dumps({"messages": [say("user", "q")]})))
    assert rows[:]["prompt"] == [[say("user", "q")]]
