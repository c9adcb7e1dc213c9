from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from hf_latent.data.encoding import Encoder
from hf_latent.evaluation import is_correct, predict
from hf_latent.evaluation.scoring import load_scorer
from hf_latent.evaluation.scoring.breakdown import OTHER, break_down, breakdown_tables
from hf_latent.evaluation.summary import interval, majority_baseline

from ..helpers import latent_model

SAME = [
    ("1,000", "1000"),
    ("1000.0", "$1000"),
    ("$1,000.00", "1000"),
    ("-3", "-3.0"),
    ("72 clips.", "72"),
    ("5 pies", "5"),
    (".5", "0.50"),
    ("1/2", "0.5"),
    ("\\frac{3}{4}", "3/4"),
]
SAME += [("bob", "bob"), (" Bob.", "bob"), ("(B)", "B"), ("b) a river", "B"), ("None", "None")]
SAME += [("K", "(K)"), ("(M) eleven", "(M)"), ("C)48", "C"), ("C", "C)48"), ("(B)", r"\text{(B)}")]
SAME += [("12", "12 (pears)"), ("1 pear", "1 (pears)"), ("3/4", "3/4 (cup)"), ("2.5", "2.50 (miles per hour)")]
SAME += [("4500", r"4,\!500"), ("36", r"36\text{ square units}"), ("north", r"\text{north}"), ("90", r"90^\circ")]
SAME += [("3-2i", "3 - 2i"), ("a+b", "a + b"), ("$7$", "7"), (r"\boxed{2x}", "2x"), ("x^2", "x^{2}"), ("5", r"\$5")]
SAME += [("(1,2)", r"\left(1, 2\right)"), ("5", "5 (m)"), ("$5", "5 (dollars)"), ("5", r"5\text{ cm}^2")]
SAME += [("4-5k", "$4-5 k$"), ("a^2 - 9b^2", "a ^ { 2 } - 9 b ^ { 2 }"), ("1+2x", "2x + 1"), ("2(n+1)", "2n+2")]
SAME += [("x/2", r"\frac{x}{2}"), ("y=2x+1", "y = 2 x + 1"), ("(x-1)(x+1)", "x^2-1"), ("2h+3m", "3m+2h")]
SAME += [("6.666667", "6.666666666666667"), ("3.14159", "3.14"), ("0.67", "2/3"), ("0.3", "0.30000000000000004")]
SAME += [('{"a":1,"b":[2.0]}', '{"b": [2], "a": 1}'), ('```json\n{"a": "\\u00e9"}\n```', '{"a":"é"}'), ("2/4", "1/2")]
DIFFERENT = [
    *[("3", "3.33"), ("0.5", "0.54"), ("0.01", "0.014"), ("3.15", "3.14159"), ("2.51", "2.50"), ("0.3", "1/3")],
    *[('{"a": true}', '{"a": 1}'), ('{"a": "1"}', '{"a": 1}'), ("[1, 2]", "[2, 1]"), ('{"a": 1}', '{"a": 1, "b": 2}')],
    *[("a-b-c", "a-c-b"), ("x+1", "y+1"), ("1+2m", "1+2s"), ("1 1/2", "11/2"), ("x^2", "2x"), ("5 m/s", "5 km/s")],
    *[("1/0", "1"), ("x-1", "1-x"), ("x+1 or 2", "x+1"), ("1234567890123456.5", "1234567890123456.4")],
    *((wrong, "B") for wrong in ("(B), C", "B)C)", "(B)/C", "B) and C are right", "B. No, C")),
    ("(x)^2", "x"),
    ("(n)(n+1)/2", "n"),
    ("x", "(x) + 1"),
    *((wrong, "5 (cents)") for wrong in ("$5", "5%", "5°", "5 кг")),
    ("5 m", "5 (ms)"),
    ("5 cm", r"5\text{ cm}^2"),
    *(("5", reference) for reference in ("5 (tens)", r"5\text{ or more}", r"5\text{ squared}")),
    ("23", r"2\;3"),
    ("30%", "30°"),
    ("2^10", "2^{1}0"),
    ("(A) or (B)", "A"),
    ("A) or B", "A"),
    ("A", "(a) 5, (b) 6"),
    ("13", "12 (pears)"),
    ("12 plums", "12 (pears)"),
    ("5 cm", "5 (m)"),
    ("5", r"5\text{ million}"),
    ("2", "2 (x)"),
    ("2", "2x"),
    ("6+5i", "6-5i"),
    ("6", "6-5i"),
    ("3,250", r"3,\!25"),
    ("[1,2)", "(1, 2)"),
    ("1, 000", "1,000"),
    ("$1$ or $2$", "1"),
    ("5", r"5\text{ p.m.}"),
    ("1000", "100"),
    ("3", "-3"),
    ("1,00", "100"),
    ("72 or 73", "72"),
    ("not 72", "72"),
    ("72 million", "72"),
    ("3 dozen", "3"),
    ("5 k", "5"),
    ("2 thirds", "2"),
    ("2 pi", "2"),
    ("5 squared", "5"),
    ("1e9999999999999999999999", "1"),
    ("", "0"),
    ("3+4", "7"),
    ("1/3", "0.5"),
]
DIFFERENT += [
    ("a river", "A"),
    ("C", "B"),
    ("bobby", "bob"),
    ("12345678901234567891", "12345678901234567890"),
    ("1 2", "12"),
]

SAME += [
    ("上海。", "上海"),
    ("（C）", "C"),
    ("C。", "C"),
    ("C．长江", "C"),
    ("7个", "7"),
    ("３千克", "3"),
    ("**7**个", "7"),
]
SAME += [("**7**", "7"), ("**Oslo.**", "oslo"), ("**(B)** tin", "B"), ("`7`", "7"), ("−7", "-7"), ("2,4,8", "2, 4, 8")]
SAME += [("5*sqrt(7)", r"5\sqrt{7}"), ("9pi", r"9\pi"), ("9π", r"9\pi"), ("√12", r"2\sqrt{3}"), ("x**2+1", "1+x²")]
SAME += [("x^12+1", "1+x^{12}"), ("2^10", "2^{10}"), ("e^(2x)", "e^{2x}"), ("sqrt(1+sqrt(2))", r"\sqrt{1+\sqrt{2}}")]
SAME += [("35", r"35\%"), ("50%", r"\frac{1}{2}"), ("x=7", "7"), ("7", "x = 7"), ("x=1/2", "x=0.5"), ("b", "B")]
SAME += [("4.8e-19", r"4.8\times10^{-19}"), ("3 x 10^8", "3e8"), ("4.8×10⁻¹⁹ C", "4.8e-19"), ("1.414", r"\sqrt{2}")]
SAME += [("R/r", r"\frac{R}{r}"), ("(1/2, 3)", r"(\frac{1}{2}, 3)"), ("[0.5, 1)", r"[\frac{1}{2}, 1)"), ("NO", "no")]
SAME += [("A Red Barn", "a red barn"), ("UPPER-LEFT", "upper-left"), ("5 PM", "5 pm"), ("It's Ida", "it's ida")]
SAME += [("x = 1\n    return x", "    x = 1\n    return x\n"), (r"\{2, \frac{1}{2}\}", r"\{0.5, 2\}")]
DIFFERENT += [
    (r"9.1\times10^{-31}", r"1.7\times10^{-27}"),
    (r"\frac{1}{2^{64}}", r"\frac{1}{2^{63}}"),
    ("0", r"\frac{1}{2^{64}}"),
]
DIFFERENT += [
    (r"10^{-30}x", r"10^{-31}x"),
    (r"(1, \frac{1}{2^{64}})", r"(1, \frac{1}{2^{63}})"),
    ("[0.5, 1]", r"[\frac{1}{2}, 1)"),
]
DIFFERENT += [
    ("r/R", "R/r"),
    (r"\frac{r}{R}", r"\frac{R}{r}"),
    ("M-m", "m-M"),
    ("r", "R"),
    (r"2\Delta x", r"2\delta x"),
]
DIFFERENT += [
    ("2 mW", "2 MW"),
    ("5 mb", "5 MB"),
    ("5 Mm", "5 mm"),
    ("2 mW", "2 (MW)"),
    ("2 Nm/s", "2 mN/s"),
    ("CO", "Co"),
]
DIFFERENT += [("'quiet'", "'QUIET'"), ("print(X)", "print(x)"), ("getUser", "getuser"), ("user.Name", "user.name")]
DIFFERENT += [
    ('{"a": "Ok"}', '{"a": "ok"}'),
    ('{"A": 1}', '{"a": 1}'),
    ('{"a": "x - y"}', '{"a": "x-y"}'),
    ("aB3x", "ab3x"),
]
DIFFERENT += [
    ('f("a - b")', 'f("a-b")'),
    ("if a:\n    b()\nc()", "if a:\n    b()\n    c()"),
    ("2**3", "23"),
    ("x²", "x2"),
]
DIFFERENT += [
    ("7万", "7"),
    ("7个半", "7"),
    ("7不对", "7"),
    ("1，234", "1234"),
    ("€5", "$5"),
    ("$35", "35%"),
    ("35 cats", "35%"),
]
DIFFERENT += [
    ("y=7", "x=7"),
    ("0.1234567890123500", "0.1234567890123456"),
    (r"\sqrt{x^2}+1", "x+1"),
    ("1.41", r"\sqrt{3}"),
]
DIFFERENT += [("9^{9^{9^{9}}}/2", "1/2"), ("1/0", "2/0"), (r"\infty", r"-\infty"), ("", "B"), ("B", "")]
SAME += [
    ("9.1e-31 kg", "9.1×10⁻³¹ kg"),
    ("5.0 kg", "5kg"),
    ("25 °C", "25°C"),
    ("42 元", "42元"),
    ("42", "42元"),
    ("10^-3", "0.001"),
    ("60 km/h", "60"),
    ("x <= 3", r"x \leq 3"),
    ("±2", r"\pm 2"),
    ("2θ", r"2\theta"),
    ("(-inf, 3]", r"(-\infty, 3]"),
    ("1 1/2", "1.5"),
    ("1½", "1.5"),
    ("+5", "5"),
    ("B、北京", "B"),
    ("选B", "B"),
    ("Option B", "B"),
    ("B", "B. Paris"),
    ("***42***", "42"),
    ("《红楼梦》", "红楼梦"),
    ("```py\nf(1)\n```", "f(1)"),
    ("5 dollars", "$5"),
]
DIFFERENT += [
    ("Mg", "mg"),
    ("5 Mbar", "5 mbar"),
    ("x=a", "x=A"),
    ("Aa", "aa"),
    ("return true", "return True"),
    ("1/2/2024", "2/4/2024"),
    ("02134", "2134"),
    ("5 cents", "$5"),
    ("5个月", "5%"),
    ("3 bn", "3"),
    ("2 x", "2"),
    ("1.6e-19", "1.64e-19"),
    ("# c\nx=1", "# c x=1"),
    ("A: wrong, B: right", "A"),
    ("42", "42万"),
    ("5 g", "5 kg"),
]


@pytest.mark.parametrize(("answer", "reference"), SAME + DIFFERENT)
def test_numbers_go_by_value_choices_by_letter_and_text_as_text(answer, reference):
    assert is_correct(answer, reference) == ((answer, reference) in SAME)


@pytest.mark.parametrize(
    ("name", "answer", "reference", "score"),
    [
        ("label", "Yes, because it flies.", "yes", 1),
        ("label", "yes or no", "yes", 0),
        ("label", "not positive", "positive", 0),
        ("label", "1.5", "1", 0),
        ("f1", "The red barn.", "a red barn door", 0.8),
        ("label", "是的，它会飞。", "是的", 1),
        ("label", "**Yes.** It flies.", "yes", 1),
        ("f1", "河流经三个省份。", "河流经三个省", 12 / 13),
        ("label", "(B) tin", "B", 1),
        ("f1", "−5 mW", "5 MW", 0),
        ("f1", "किताब", "कुतुब", 0),
        ("f1", "It's 1,000", "its １０００", 1),
        ("f1", "-5", "5", 0),
        ("f1", "", "barn", 0),
        ("f1", "the", "A", 0),
    ],
)
def test_the_named_scorers(name, answer, reference, score):
    assert load_scorer(name)(answer, reference) == pytest.approx(score)


NOTATIONS = [
    lambda digits, power: f"{Decimal(f'{digits}e{power}'):f}",
    lambda digits, power: f"{digits[0]}.{digits[1:]}e{power + len(digits) - 1}",
    lambda digits, power: rf"{digits[0]}.{digits[1:]}\times10^{{{power + len(digits) - 1}}}",
    lambda digits, power: f"{digits} * 10^{power}",
    lambda digits, power: rf"\frac{{{digits}}}{{10^{{{-power}}}}}",
]


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(10, 10**20), st.integers(-90, 90), st.data())
def test_numbers_that_differ_within_the_digits_written_are_told_apart_at_any_magnitude(number, power, data):
    digits, first, second = str(number), data.draw(st.sampled_from(NOTATIONS)), data.draw(st.sampled_from(NOTATIONS))
    at = data.draw(st.integers(0, len(digits) - 1))
    other = digits[:at] + data.draw(st.sampled_from(sorted(set("123456789") - {digits[at]}))) + digits[at + 1 :]
    assert is_correct(first(digits, power), second(digits, power))
    assert not is_correct(first(other, power), second(digits, power))
    assert not is_correct(first(digits, power + 1), second(digits, power))


def test_json_answers_are_scored_field_by_field():
    references = ['{"act": "pay", "to": {"id": 7}}', '{"act": "deny", "why": null}', '{"act": "pay", "to": {"id": 1}}']
    found = break_down(
        ['{"to": {"id": 7.0}, "act": "Pay"}', '{"act": "deny"}', '{"act": "pay", "to'], references, [0] * 3
    )
    assert breakdown_tables({"out": found})[0].rows == [
        ["act", "3", "33.3%"],
        ["to.id", "2", "50.0%"],
        ["why", "1", "0.0%"],
    ]


def test_labels_get_a_confusion_table_and_other_answers_none():
    answers, references = ["Yes.", "no", "maybe", "yes, it is", "no"], ["yes", "yes", "yes", "no", "no"]
    (table,) = breakdown_tables({"out": break_down(answers, references, list(map(is_correct, answers, references)))})
    assert (table.columns, table.rows) == (
        ["label", "no", "yes", OTHER],
        [["no", "1", "1", "0"], ["yes", "1", "1", "1"]],
    )
    numbers, names = ([f"{prefix}{number % 20}" for number in range(60)] for prefix in ("", "intent_"))
    assert break_down(numbers, numbers, [1] * 60) == {}
    assert breakdown_tables({"out": break_down(names, names, [1] * 60)})[0].rows[0] == ["intent_0", "3", "intent_0 (3)"]


def test_the_majority_baseline_is_what_the_commonest_answer_would_score():
    assert majority_baseline(["7", "8", "7.0", "7"], is_correct) == {"answer": "7", "accuracy": 0.75}


@pytest.mark.parametrize(("right", "count"), [(0, 10), (7, 20), (100, 100)])
def test_the_interval_is_wilsons(right, count):
    assert interval(right / count, count) == pytest.approx(
        tuple(binomtest(right, count).proportion_ci(method="wilson")), abs=1e-9
    )


def test_a_long_prompt_is_cut_off_at_the_position_limit_and_its_neighbour_is_not():
    model = latent_model("gpt2", base={"max_position_embeddings": 40})
    long, short = predict(model, ["4 " * 27, "4"], max_new_tokens=10, min_new_tokens=10)
    assert (len(long.token_ids), len(short.token_ids)) == (3, 10) and long.cut_off and short.cut_off


def test_a_bare_question_keeps_its_start_token_beside_a_chat():
    model = latent_model()
    encoder, chat = Encoder(model.tokenizer, model.config), {"prompt": [{"role": "user", "content": "2"}]}
    assert encoder.prompt_ids([chat, {"prompt": "4"}]) == [*encoder.prompt_ids([chat]), model.tokenizer("4").input_ids]


def test_a_line_break_can_be_the_cue():
    model = latent_model(cue="\n")
    ids = [token for text in "1\n2\n3" for token in model.tokenizer(text, add_special_tokens=False).input_ids]
    forced = {"prefix_allowed_tokens_fn": lambda _, written: [ids[len(written) - 2]], "max_new_tokens": len(ids)}
    assert predict(model, ["4"], reasoning="explicit", **forced)[0].answer == "3"


def test_predict_refuses_more_than_one_answer_per_row():
    with pytest.raises(ValueError, match="one answer per row"):
        predict(latent_model(), ["4"], num_return_sequences=2, do_sample=True)
