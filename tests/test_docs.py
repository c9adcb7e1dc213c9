"""The Python snippets of the README and the manual run, with tiny local stand-ins for what they download."""

import csv
import json
import re
from pathlib import Path

import datasets
import pytest

from hf_latent import LatentConfig
from hf_latent.data.tasks import generate_rows

from .helpers import backbone, tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def write_stand_ins(folder):
    backbone().save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M")
    tokenizer().save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M")
    # The manual's snippets load as `out` what the README's saves.
    (folder / "out").symlink_to("out-python")
    for split in ("train", "test"):
        rows = [
            (row["prompt"], "\n".join(row["steps"]), row["completion"]) for row in generate_rows("chain3", split, 20)
        ]
        with (folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("question", "steps", "answer"), *rows])
    gsm8k, svamp = {"question": "1+1?", "answer": "<<1+1=2>>2\n#### 2"}, {"question_concat": "1+1?", "Answer": 2}
    chat = {"messages": [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "2"}]}
    files = {"openai/gsm8k/main/train": gsm8k, "ChilleD/SVAMP/train": svamp, "ChilleD/SVAMP/test": svamp, "chats": chat}
    for name, row in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.jsonl").write_text((json.dumps(row) + "\n") * 20)


@pytest.mark.slow
def test_every_python_snippet_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write_stand_ins(tmp_path)
    snippets = [code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    for code in snippets:
        exec(code, {})
    assert len(snippets) > 5 and (tmp_path / "merged/model.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_recipe_that_a_page_names_exists(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    named = [
        ROOT / path for path in re.findall(r"\b(?:recipes|benchmarks)/[\w/.-]*\w\.\w+", text) if "outputs" not in path
    ]
    assert [path for path in links + named if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_section_that_a_page_links_to_exists(page):
    for path, section in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / path if path else page).read_text(), re.MULTILINE)
        assert section in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 16_000


def test_the_gains_of_latent_exits_are_the_recorded_ones():
    results = json.loads((ROOT / "benchmarks/results/thinking.json").read_text())["results"]
    full, exits = results["halting"], results["both"]
    speed = f"{exits['speed']['median']:.2f}×"
    scores = f"{full['accuracy']:.1%} at full depth, and {exits['accuracy']:.1%} at {exits['latent_depth']:.2f} layers"
    text = (ROOT / "docs/results.md").read_text()
    assert scores in text and speed in text and speed in (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "latents"), [("arithmetic-pythia", "teacher_forced"), ("refunds-smollm2", "readable")]
)
def test_a_model_to_try_is_small_has_no_code_and_has_a_config_that_this_release_reads(name, latents):
    folder = ROOT / "model_cards" / name
    assert 0 < (folder / "model.safetensors").stat().st_size < sum(f.stat().st_size for f in folder.iterdir()) <= 20e6
    assert not list(folder.glob("*.py"))
    assert LatentConfig.from_pretrained(folder).latent_training == latents


def test_the_policy_beside_the_refunds_model_is_the_system_message_that_it_learnt_from():
    system = generate_rows("refunds", "train", 1)[0]["prompt"][0]["content"]
    assert (ROOT / "model_cards/refunds-smollm2/policy.txt").read_text() == f"{system}\n"


def test_the_figures_of_multiplication_are_the_recorded_ones():
    latent, chain, answer = json.loads((ROOT / "benchmarks/results/multiplication_4x4.json").read_text())[
        "models"
    ].values()
    figures = f"{latent['accuracy']:.1%} in {latent['latents']:.0f} latents, at {latent['speed']:.1f}× the speed"
    figures += f" of the chain-only one, which scores {chain['accuracy']:.1%}."
    assert f"{figures} The answer-only one scores {answer['accuracy']:.1%}" in (ROOT / "docs/results.md").read_text()


def test_the_figures_of_unfamiliar_questions_are_the_recorded_ones():
    records = (ROOT / f"benchmarks/results/unfamiliar{name}.json" for name in ("", "_refunds"))
    arithmetic, refunds = (json.loads(record.read_text())["results"] for record in records)
    text = (ROOT / "docs/results.md").read_text()
    assert f"other kinds, at {arithmetic['time with flagging / without']['median']:.2f}× the time" in text
    for kind, words in {"familiar": "familiar", "unrelated": "unrelated", "other wordings": "with held-out"}.items():
        assert f"{refunds[kind]['flagged']} of {refunds[kind]['questions']} {words}" in text


def test_the_figures_of_the_demo_are_the_recorded_ones():
    demo = json.loads((ROOT / "benchmarks/results/demo.json").read_text())
    text = (ROOT / "docs/results.md").read_text().partition("## The demo")[2].partition("\n## ")[0]
    stated = [float(figure) / 100 for figure in re.findall(r"([\d.]+)%", text)]
    assert stated == pytest.approx(list(demo["overall_accuracy"].values()), abs=5e-4)
    assert f"{demo['seconds_per_answer']['chain_only'] / demo['seconds_per_answer']['latent']:.1f}×" in text


@pytest.mark.parametrize(
    ("task", "record"),
    [
        ("Refunds", "refunds"),
        ("bAbI 19", "babi_19"),
        ("StepGame", "stepgame"),
        ("Word problems", "word_problems"),
        ("Arithmetic", "arithmetic"),
    ],
)
def test_the_tables_of_tasks_have_the_recorded_figures(task, record):
    models = json.loads((ROOT / f"benchmarks/results/{record}.json").read_text())["results"]
    text, readme = (ROOT / "docs/results.md").read_text(), (ROOT / "README.md").read_text()
    names = {"latent": "Readable", "chain": "Chain only", "answer_only": "Answer only"}
    others, cells = {"teacher_forced": "Teacher-forced", "terse_chain": "Terse chain"}, {}
    for kind in models.keys() - {"commonest answer"}:
        m = models[kind]
        figures = f"{m['accuracy']:.1%}", f"{m['passes']:.1f}", f"{1000 * m['seconds']:,.0f} ms"
        assert f"| {task} | {(names | others)[kind]} | {' | '.join(figures)} ({m['speed']:.1f}×) |" in text
        cells[kind] = ", ".join(figures)
    assert f"| {task} | {' | '.join(cells[kind] for kind in names)} |" in readme
    assert "terse_chain" not in cells or f"terse chain | | {cells['terse_chain']} |" in readme
    assert record != "arithmetic" or f"take {1000 * models['teacher_forced']['seconds']:.0f} ms" in readme
    tokens = f"{models['latent']['tokens_per_latent']:.2f}"
    assert tokens in text and tokens in readme
    gap, low, high = (f"{100 * value:+.1f}".replace("-", "−") for value in models["latent"]["minus_chain"].values())
    assert f"{gap} points ({low} to {high}), at {tokens} tokens a latent" in text
    assert models["commonest answer"] < models["answer_only"]["accuracy"] or f"{models['commonest answer']:.1%}" in text


def test_the_times_on_a_gpu_are_the_recorded_ones():
    jobs = json.loads((ROOT / "benchmarks/results/gpu_report.json").read_text())
    stock, readable, forced = (
        1000 * jobs[f"training/gpt2-shape/batch 128/{name}"]["results"]["seconds"]["median"]
        for name in ("stock LoRA", "readable", "teacher-forced")
    )
    figures = f"{readable:.0f} ms with readable latents, {forced:.0f} teacher-forced, and {stock:.0f} with stock LoRA"
    assert figures in (ROOT / "docs/results.md").read_text()


def test_the_table_of_rewards_has_the_recorded_figures():
    records = (ROOT / f"benchmarks/results/grpo_{name}.json" for name in ("tiny", "babi_19"))
    seeds = [seed for record in records for seed in json.loads(record.read_text())["results"].values()]
    for run in ("start", "more updates", "rewarded", "with a cost"):
        cells = " | ".join(
            f"{seed[run]['accuracy']:.1%} in {seed[run]['latents']:.1f}" if run in seed else "Not run" for seed in seeds
        )
        assert f"| {cells} |" in (ROOT / "docs/results.md").read_text()


def test_the_cost_of_pmps_on_a_pretrained_model_is_the_recorded_one():
    results = json.loads((ROOT / "benchmarks/results/pmps_babi_19.json").read_text())["results"]
    text, means = (ROOT / "docs/results.md").read_text(), []
    delays = {"0.1": "latent", "0.1, no delay": "no_pmps_delay", "0.1, full delay": "full_pmps_delay"}
    for weight, name in ({"0": "no_pmps"} | delays).items():
        seeds = [results[seed + name] for seed in ("", "seed_0-", "seed_1-")]
        cell = ", ".join(f"{run['accuracy']:.1%} in {run['latents']:.1f}" for run in seeds)
        assert f"| bAbI 19 | {weight} | {cell} |" in text
        means.append(100 * sum(run["accuracy"] for run in seeds) / 3)
    assert f"{means[0] - means[1]:.1f} points on average, and {means[0] - means[2]:.1f} without its delay" in text
    assert f"gradient norm, loses {means[0] - means[3]:.1f}." in text


def test_the_table_of_pmps_with_readable_latents_has_the_recorded_figures():
    runs = [json.loads(line) for line in (ROOT / "benchmarks/results/pmps_readable.jsonl").read_text().splitlines()]
    for task, recipe in {(run["task"], run["recipe"]) for run in runs}:
        seeds = [run for run in runs if (run["task"], run["recipe"]) == (task, recipe)]
        cell = ", ".join(f"{run['accuracy']:.1%} in {run['latents']:.1f}" for run in seeds)
        assert f"| {cell} |" in (ROOT / "docs/results.md").read_text()
