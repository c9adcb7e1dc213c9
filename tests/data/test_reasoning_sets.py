"""The shapes of popular sets, with rows of our own."""

import json
import tracemalloc

import pytest
from datasets import Dataset

from hf_latent.data import as_examples, chat_inputs, load_examples, load_prompts
from hf_latent.data.reading import text

Q, TRACE = "How many legs have 3 hens and a cat?", ["Hens give 6.", "The cat adds 4."]
SOLUTION = ["Three hens have 6 legs.", "With the cat that is $\\boxed{10}$."]
THOUGHT, WRITTEN = "\n\n".join(TRACE), "\n".join(SOLUTION)
PARAGRAPHS = [f"{TRACE[0]}\n", TRACE[1]]
MARKED = f"<|begin_of_thought|>\n{THOUGHT}\n<|end_of_thought|>\n\n<|begin_of_solution|>\n{WRITTEN}\n<|end_of_solution|>"


def chat(reply):
    return [{"role": "user", "content": Q}, {"role": "assistant", "content": reply}]


def lines(*rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


SETS = {
    "OpenR1-Math": (
        {"problem": Q, "solution": "x", "answer": "10", "messages": chat(f"<think>{THOUGHT}</think>{WRITTEN}")},
        PARAGRAPHS,
    ),
    "Bespoke-Stratos": (
        {"system": "", "conversations": [{"from": "user", "value": Q}, {"from": "assistant", "value": MARKED}]},
        PARAGRAPHS,
    ),
    "OpenThoughts": (
        {"problem": Q, "deepseek_reasoning": THOUGHT, "deepseek_solution": WRITTEN, "ground_truth_solution": "x"},
        PARAGRAPHS,
    ),
    "s1K": (
        {"question": Q, "solution": "x", "cot": None, "thinking_trajectories": [THOUGHT], "attempt": WRITTEN},
        PARAGRAPHS,
    ),
    "NuminaMath": ({"problem": Q, "solution": WRITTEN, "messages": chat(WRITTEN)}, SOLUTION),
    "MATH": ({"problem": Q, "level": "Level 1", "solution": WRITTEN}, SOLUTION),
    "MetaMathQA": ({"query": Q, "response": "\n".join([*TRACE, "#### 10", "The answer is: 10"])}, TRACE),
    "GSM8k-Aug-NL": ({"question": Q, "cot": " ".join(TRACE), "answer": "10"}, [" ".join(TRACE)]),
    "answer tags": ({"question": Q, "response": f"<think>{THOUGHT}</think>\n<answer> 10 </answer>"}, PARAGRAPHS),
    "a list of one answer": ({"question": Q, "final_answer": [10.0]}, []),
}


@pytest.mark.parametrize("name", SETS)
def test_a_popular_set_gives_steps_and_its_final_answer_with_no_option(name, save):
    record, steps = SETS[name]
    for rows in (
        load_examples(save("a.jsonl", lines(record))),
        as_examples(Dataset.from_list([record]).to_iterable_dataset()),
    ):
        (row,) = rows
        assert (chat_inputs(row)[0], row["steps"], row["completion"]) == (chat("")[:1], steps, "10")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("s1K", "trace in 'thinking_trajectories', and not ['solution']"),
        ("OpenR1-Math", "'solution' is not trained on"),
    ],
)
def test_the_choice_between_a_trace_and_a_reference_solution_is_said_and_can_be_changed(name, said, save, caplog):
    path = save("a.jsonl", lines(SETS[name][0]))
    load_examples(path)
    assert said in caplog.text and load_examples(path, completion_column="solution")[0]["completion"] == "x"


@pytest.mark.parametrize(
    ("reply", "steps", "answer"),
    [
        ("Add.\nSo $\\boxed{\\frac{1}{\\{2\\}}}$.", 2, "\\frac{1}{\\{2\\}}"),
        ("Roots: $\\boxed{1}$ and $\\boxed{-2}$.", 1, "1, -2"),
        ("We get\n\\begin{align}\nx &= 1\n\\end{align}\nso $\\boxed 1$.", 3, "1"),
        ("\\boxed{7}", 0, "7"),
        ("So $\\boxed{12}$.\nThe answer is correct.", 2, "12"),
        ("It is \\boxed{3}, I thought. Really it is \\boxed 1.5 here.", 1, "1.5"),
        ("Add.\nThe answer is therefore a*.", 1, "a*"),
        ("Add.\nThe answer is #### 4", 2, "4"),
        ("Count them. So the answer is **(B)**.", 1, "(B)"),
        ("Count.\nThe final answer is $\\boxed{2.5}$.", 2, "2.5"),
        *((f"Add.\n\n{end}", 1, "12") for end in ("Answer: 12", "**Answer:** 12", "**Final Answer: 12**", "答案：12")),
        *(
            (f"Add.\n{end}", 1, "12")
            for end in ("所以答案是12。", "### Answer\n12", "#### Answer: 12", "ANSWER: **12**.")
        ),
        ("Answer: 3. No, add one more. Answer: 12\n\nI hope that helps!", 1, "12"),
        ("So $\\boxed{3}$.\nWait, one is left over, so the answer is 12.", 2, "12"),
        ("Add.\nThe answer is **5** apples.", 1, "5 apples"),
        ("2+3=5, so the answer is 5.", 1, "5"),
        ("2+3=5，所以答案是5。", 1, "5"),
        ("So.\nAnswer: B. Paris", 1, "B. Paris"),
        ("So.\n- Answer: not stated", 1, "not stated"),
        ("\\boxed{5}\nHmm.\nAnswer: no solution", 3, "no solution"),
        ("\\boxed{2}\nHmm.\nAnswer: 2^10", 3, "2^10"),
        ("先得\\boxed{5}。有误。应是\\boxed{6}。", 1, "6"),
        ("I got \\boxed{5}, but it is \\boxed{6}.", 1, "6"),
        ("So $\\boxed{B}$.\nAnswer: C", 2, "C"),
        ("Add.\n#### 3\nThe answer is: 12", 1, "12"),
        ("The answer is 3.\nNo: $\\boxed{12}$.", 2, "12"),
        ("So $\\boxed{12}$.\nThe answer is a multiple of 3.", 2, "12"),
        ("So $\\boxed{12}$.\nThe answer is $12$ pens.", 2, "12"),
        *(
            (prose, 0, prose)
            for prose in (
                "The answer is simple: drink more water.",
                "The answer is no because it rains.",
                "The answer is 4. Then ask again tomorrow.",
                "The answer is correct.",
                "Look.\nAnswer: Paris\nActually it is Lyon.",
                "def f(s):\n    return s.split('</think>')[-1]",
                "print('Done. The answer is ' + x)",
                "class Quiz:\n    answer: int",
                "print(6 * 7)\n# Answer: 42",
                "Pack these.\nAnswer:\n- a tent\n- a stove.",
                '{"tex": "\\\\boxed{3}", "note": "#### 4"}',
                "Nobody knows what the answer is today.",
            )
        ),
    ],
)
def test_a_final_answer_is_taken_only_where_it_is_marked(reply, steps, answer):
    (row,) = as_examples([{"question": Q, "response": reply}])
    assert (len(row["steps"]), row["completion"]) == (steps, answer)


def test_a_reply_that_goes_back_on_its_box_and_talks_on_is_refused():
    with pytest.raises(ValueError, match="then states another"):
        as_examples([{"question": Q, "response": "\\boxed{3}. No, the answer is 5. Sorry about that."}])


@pytest.mark.parametrize("tag", ["think", "thinking", "reasoning"])
def test_code_keeps_its_indentation_in_a_trace_and_in_an_answer(tag, save):
    trace, body = "    if n:\n\n        n -= 1\n    go(n)", "    return n"
    reply = f"<{tag}>\n{trace}\n</{tag}>\n{body}\n"
    sources = [
        save("a.jsonl", lines({"question": Q, "response": reply})),
        save("b.jsonl", lines({"messages": chat(reply)})),
        save("c.jsonl", lines({"messages": [chat("")[0], chat(body)[1] | {"reasoning": trace}]})),
        save("d.jsonl", lines({"prompt": Q, "steps": trace, "completion": body})),
        save("e.csv", f'question,cot,answer\nq,"{trace}",{body}\n'),
    ]
    for (row,) in map(load_examples, sources):
        assert ("\n".join(row["steps"]), row["completion"]) == (trace, body)


@pytest.mark.parametrize(
    "answer",
    [{"refund": True, "flag": False}, {"a": 1, "b": 0}, {"from": "Åre", "to": None, "value": "</think>"}, [{"id": 7}]],
)
def test_an_object_is_an_answer_as_json_text(answer, save):
    records = [{"question": Q, "answer": answer}, *[{"messages": chat(answer)}] * isinstance(answer, dict)]
    for record in records:
        assert load_examples(save("a.jsonl", lines(record)))[0]["completion"] == json.dumps(answer, ensure_ascii=False)


@pytest.mark.parametrize("content", [lines(chat("10"), chat("11")), json.dumps([chat("10"), chat("11")], indent=1)])
def test_a_bare_list_of_messages_is_a_chat(content, save):
    assert load_examples(save("a.json", content))[:]["completion"] == ["10", "11"]


def test_the_whole_reply_can_be_kept(save):
    rows = load_examples(save("a.jsonl", lines(SETS["Bespoke-Stratos"][0])), completion="whole")
    assert (rows[0]["steps"], rows[0]["completion"]) == (PARAGRAPHS, WRITTEN)


def test_a_system_column_opens_the_chat_and_alpacas_history_precedes_its_instruction():
    system = {"role": "system", "content": "Be brief."}
    assert as_examples([{"system": "Be brief.", "messages": chat("10")}])[0]["prompt"] == [system, chat("")[0]]
    alpaca = {"system": "Be brief.", "instruction": "And", "input": "a dog?", "output": "14", "history": [[Q, "10"]]}
    assert list(as_examples([alpaca]))[-1]["prompt"] == [
        system,
        *chat("10"),
        {"role": "user", "content": "And\na dog?"},
    ]


def test_llama_factorys_parts_and_function_calls_load():
    call = {"name": "add", "arguments": {"a": 6}}
    turns = [("human", Q), ("function_call", json.dumps(call)), ("observation", "10"), ("gpt", "10")]
    _, row = as_examples([{"conversations": [{"from": role, "value": value} for role, value in turns]}])
    assert (
        chat_inputs(row)[0][1]["tool_calls"] == [{"type": "function", "function": call}] and row["completion"] == "10"
    )
    (row,) = as_examples(
        [{"messages": chat([{"type": "reasoning", "value": THOUGHT}, {"type": "text", "value": "10"}])}]
    )
    assert (row["steps"], row["completion"]) == (PARAGRAPHS, "10")


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"instruction": "Sort.", "input": '["b", "a"]', "output": "A"}, 'Sort.\n["b", "a"]'),
        ({"instruction": "Sort.", "input": "", "output": "A"}, "Sort."),
        ({"Body": "Jo has 2.", "Question": "So?", "Answer": "A"}, "Jo has 2.\nSo?"),
        ({"Body": "Jo has 2.", "Question": "So?", "question_concat": "Jo has 2. So?", "Answer": "A"}, "Jo has 2. So?"),
        (
            {"context": "Owls fly.", "question": "True?", "options": ["A) Yes", "B) No"], "answer": "A"},
            "Owls fly.\nTrue?\nA) Yes\nB) No",
        ),
        ({"question": "Which?", "options": ["one", 2], "correct": "A"}, "Which?\n(A) one\n(B) 2"),
        (
            {"question": "Which?", "choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answerKey": "A"},
            "Which?\n(A) x\n(B) y",
        ),
    ],
)
def test_what_a_question_needs_is_joined_to_it_once(record, prompt):
    rows = as_examples([record])
    assert [(row["prompt"], row["completion"]) for row in (*rows, *as_examples(list(rows)))] == [(prompt, "A")] * 2


def test_a_template_reaches_nested_fields_and_letters_choices(save):
    record = {"q": {"stem": "Which?", "all": [{"label": "A", "text": "x"}]}, "facts": ["p", "q"], "answerKey": "A"}
    template = "{facts:lines}\n{{{facts[1]}}} {q.stem}\n{q.all}"
    assert (
        load_examples(save("a.json", lines(record)), prompt_template=template)[0]["prompt"] == "p\nq\n{q} Which?\n(A) x"
    )
    table = save("a.csv", "My title\nStory,Ask,Picks\nJo has 2.,So?,\"['x', 'y']\"\n")
    assert (
        load_prompts(table, prompt_template="{story} {Ask}\n{Picks:letters}")[0]["prompt"]
        == "Jo has 2. So?\n(A) x\n(B) y"
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{nope}", "no 'nope' in"),
        ("{q.__class__}", "no '__class__' in"),
        ("{q", "prompt_template is"),
        ("{q!r}", "a slot must be"),
        ("q", "must name a column"),
    ],
)
def test_a_bad_template_is_refused_even_when_bad_rows_are_skipped(template, message, save):
    with pytest.raises(ValueError, match=message):
        load_examples(save("a.jsonl", lines({"q": "x", "answer": 1})), prompt_template=template, on_bad_rows="skip")


def test_shifts_and_streams_are_not_calculator_notes():
    steps = ['cout<<"n="; cin>>n;', "check (x<<2)==(y>>1) first", "x<<2 = y>>1"]
    assert as_examples([{"question": "q", "steps": [*steps, "so <<2*(1+.5)=3>>3"], "answer": "1"}])[0]["steps"] == [
        *steps,
        "so 3",
    ]


GOOD = {"question": "q", "answer": "1"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines(GOOD, GOOD | {"answer": None}, GOOD | {"answer": "<think>cut"}, GOOD)),
        ("a.jsonl", lines(GOOD, '{"question": "cu', "not json", GOOD)),
        ("a.csv", "question,answer\nq,1,000\nq,\nq,1\nq,1\n"),
        ("a.txt", "q||s #### 1\nq||s\nq||s ####\nq||s #### 1\n"),
    ],
)
def test_bad_rows_stop_the_load_with_the_remedy_or_are_skipped_and_counted(name, content, save, caplog):
    with pytest.raises(ValueError, match="line 2: .*on_bad_rows='skip'"):
        load_examples(path := save(name, content))
    assert load_examples(path, on_bad_rows="skip")[:]["completion"] == ["1", "1"]
    assert f"{name}, line 2 and 1 more: skipped as a bad row. The first: " in caplog.text


def test_skipping_never_keeps_an_odd_first_row_in_place_of_the_others(save):
    cut, whole = {"question": "q", "answer": "She has 3 and th"}, {"question": "q", "answer": "So.\n#### 1"}
    assert len(load_examples(save("a.jsonl", lines(whole, cut, whole, whole)), on_bad_rows="skip")) == 3
    with pytest.raises(ValueError, match="but b.jsonl, line 1 does not"):
        load_examples(save("b.jsonl", lines(cut, whole, whole, whole)), on_bad_rows="skip")
    with pytest.raises(ValueError, match="cut off"):
        as_examples([{"question": "q", "answer": "\\boxed{3}\nSo \\boxed{\\frac{5"}])


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["a", None]},
        {"options": {"temperature": 1}},
        {"A": "tin", "B": "wax"},
        {"Option 1": "tin", "Option 2": "wax"},
        {"opa": "tin", "opb": "wax"},
        {"选项A": "tin", "选项B": "wax"},
        {"endings": ["tin", "wax"]},
        {"question": "Is tin a metal?\nBe brief.", "query": "Hint: it shines. Is tin a metal? Say why."},
        {"question": "Is tin a metal? Be brief.", "body": "Is tin a metal? Say why."},
    ],
)
def test_a_prompt_that_would_lack_its_choices_or_hold_its_question_twice_is_refused(columns, save):
    path = save("a.jsonl", lines(GOOD, GOOD | columns))
    with pytest.raises(ValueError, match="prompt_template"):
        load_examples(path, on_bad_rows="skip")
    assert len(load_examples(path, prompt_template="{question}")) == 2


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"messages": chat("B"), "choices": ["tin", "wax"]}, {}),
        ({"question": "3 or 5?", "A": "3", "B": "5", "answer": "B"}, {}),
        ({"question": "q", "choices": ["tin", "wax"], "answer": "B"}, {"prompt_template": "Say: {question}"}),
    ],
)
def test_a_letter_is_no_answer_to_a_prompt_without_its_choices(record, options):
    with pytest.raises(ValueError, match="the prompt lacks"):
        as_examples([record], **options)


def test_a_logged_response_is_no_json_answer():
    record = {"prompt": "q", "response": {"choices": [{"text": "5", "finish_reason": "stop"}]}}
    with pytest.raises(ValueError, match="completion_column"):
        as_examples([record])
    assert as_examples([record], completion_column="response.choices[0].text")[0]["completion"] == "5"


def test_a_named_prompt_needs_its_choices_only_if_the_answer_points_to_one(save):
    record = {"question": "Which?", "choices": ["tin", "wax"]}
    assert len(load_examples(save("a.jsonl", lines(record | {"answer": "tin"})), prompt_column="question")) == 1
    with pytest.raises(ValueError, match="prompt_template"):
        load_examples(save("a.jsonl", lines(record | {"answer": "A"})), prompt_column="question")
    assert len(as_examples([{"question": "Add 4 and 5.", "a": 4, "b": 5, "answer": 9}])) == 1


@pytest.mark.parametrize("cell", ["[4, 9, 2]", "['b', 'a']", "  x\n", " ", '{"a": 1}'])
def test_text_goes_into_a_template_as_typed(cell):
    assert as_examples([{"x": cell, "answer": "1"}], prompt_template="f({x})")[0]["prompt"] == f"f({cell})"


def test_alpaca_rows_load_in_any_order_when_only_some_have_a_history():
    rows = [{"instruction": "b", "output": "2", "history": [["a", "1"]]}, {"instruction": "c", "output": "3"}]
    assert as_examples(rows)[:]["completion"] == ["2", "3"]
    assert as_examples(rows[::-1])[:]["prompt"] == ["c", "a\n\n1\n\nb"]


def test_a_last_row_that_starts_with_sum_and_prompts_with_commas_are_rows(save):
    assert len(load_examples(save("a.csv", "kind,question,answer\nproduct,2*3?,6\nsum,2+3?,5\n"))) == 2
    prompts = ["Name a bird", "Given this sentence of mine, question, or claim, say why", "Count to 1,000"]
    assert load_prompts(save("a.txt", "\n".join(prompts)))[:]["prompt"] == prompts


@pytest.mark.slow
def test_memory_does_not_grow_with_a_json_lines_files_length(save, monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW_SIZE", 10_000)
    peaks = []
    for rows in (10, 4000, 16000):
        path = save(f"{rows}.jsonl", lines(*[{"question": "é" + "x" * 500, "answer": "1"}] * rows))
        tracemalloc.start()
        load_examples(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
