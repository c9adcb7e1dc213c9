"""What the latents and exits do on a few questions, as data, and as one self-contained page."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from ..data.encoding import Encoder
from ..model import LatentForCausalLM
from ..model.backbone.decoder import IncrementalDecoder
from ..model.backbone.layer_pass import LayerPass
from ..model.backbone.structure import supports_exits
from ..model.latents.options import ReasoningOptions
from ..model.latents.rollout import LatentRollout
from .pages import render_page
from .predicting import predict

TOP_TOKENS = 5
# Usage has collapsed when it is spread like this share of the prototypes that the tokens could have used.
COLLAPSE_SHARE = 0.2
# A few questions hold few kinds of token, however many prototypes there are.
MOST_EXPECTED_PROTOTYPES = 24


@dataclass
class Question:
    prompt: str
    answer: str
    reference: str | None
    tokens: list[tuple[str, int]]  # each generated token, with its exit depth
    latents_used: int
    latents: list[list[tuple[str, float]]] = field(default_factory=list)  # top tokens, with their probabilities
    thoughts: list[str] = field(default_factory=list)  # in place of those, what each readable latent holds
    chain: list[str] = field(default_factory=list)
    chain_is_own: bool = False  # the model wrote it, since the row has no steps
    match: list[list[float]] = field(default_factory=list)  # [latent][chain token]
    latent_depths: list[int] = field(default_factory=list)  # the layers that each latent ran, if it was used


@dataclass
class Inspection:
    questions: list[Question]
    depth: int
    early_exit: str
    halt_threshold: float | None
    chunk_threshold: float | None = None  # of readable latents
    usage: dict[str, list[float]] = field(default_factory=dict)  # each prototype's share of the latents or tokens
    warnings: list[str] = field(default_factory=list)
    verdict: str = ""  # whether the latents matter

    def to_html(self, title: str) -> str:
        return render_page(Path(__file__).with_name("inspection.html.jinja"), title=title, **vars(self))


@torch.no_grad()
def inspect(model: LatentForCausalLM, rows: Sequence[Mapping[str, Any]], **options: Any) -> Inspection:
    """`options` go to `generate`. Where exits are off, verified exits show the depths without changing the answer."""
    config = model.config
    default_exit = "verified" if config.early_exit == "off" and supports_exits(config) else config.early_exit
    options = {"early_exit": default_exit, "halt_threshold": config.halt_threshold} | options
    encoder, decode = Encoder(model.tokenizer, config), model.tokenizer.decode
    result = Inspection([], model.runner.depth, options["early_exit"], options["halt_threshold"])
    if config.is_readable:
        result.chunk_threshold = ReasoningOptions.resolve(config, options).chunk_threshold
    latent_states, chain_states = [], []
    for row, prediction in zip(rows, predict(model, rows, 1, **options), strict=True):
        tokens = [
            (decode([token]), depth) for token, depth in zip(prediction.token_ids, prediction.exit_depths, strict=True)
        ]
        question = Question(
            encoder.prompt_text(row), prediction.answer, row.get("completion"), tokens, prediction.latents
        )
        question.latent_depths, question.thoughts = prediction.latent_depths, prediction.thoughts
        result.questions.append(question)
        if prediction.latents and not config.is_readable:
            prompt = [*encoder.prompt_ids([row])[0], *encoder.layout.opener]
            states = _read_latents(model, prompt, question, options)
            # A teacher-forced latent is matched to its own chunk, which leaves no match to show.
            if config.latent_training != "teacher_forced":
                latent_states.append(states)
                chain_states.append(_read_chain(model, encoder, row, prompt, question))
    if chain_states:
        _add_pmps(model, result, latent_states, chain_states)
    return result


def _read_latents(model: LatentForCausalLM, prompt: list[int], question: Question, options: dict[str, Any]) -> Tensor:
    """The states that were trained to show each step. An unrolled model also shows the latents after it halted."""
    is_forced = model.config.latent_training == "teacher_forced"
    reasoning = ReasoningOptions.resolve(model.config, options)
    steps = question.latents_used if is_forced else reasoning.num_latent_steps
    reasoning = replace(reasoning, num_latent_steps=steps, halt_threshold=None)
    # A latent that exits has no full-depth state of its own to read until the end.
    reasoning = replace(reasoning, latent_exit_threshold=None) if is_forced else reasoning
    decoder = IncrementalDecoder(model.runner, DynamicCache(config=model.config))
    rollout = LatentRollout(model, decoder, reasoning, model.config.reply_layout("mixed", steps))
    ids = torch.tensor([prompt], device=model.device)
    rollout.think(model.embed(ids), new_pass=lambda _: LayerPass()).close(ids[:, :0], layer_pass=LayerPass())
    # A teacher-forced model is taught a step's tokens at the state that makes its latent, one position earlier.
    shown = slice(steps) if is_forced else slice(1, None)
    states = torch.cat([rollout.start_state, rollout.states], dim=1)[0, shown]
    outputs = rollout.layer_outputs()[0, shown]
    top = model.readout(outputs).float().softmax(-1).topk(TOP_TOKENS)
    question.latents = [
        [(model.tokenizer.decode([token]), share) for token, share in zip(tokens, shares, strict=True)]
        for tokens, shares in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]
    return states


def _read_chain(
    model: LatentForCausalLM, encoder: Encoder, row: Mapping[str, Any], prompt: list[int], question: Question
) -> Tensor:
    steps = row.get("steps")
    if not steps:
        written = predict(model, [row], reasoning="explicit", early_exit="off")[0].text
        lines = written.partition(encoder.cue.strip() or "\0")[0].splitlines()
        steps, question.chain_is_own = [line.strip() for line in lines if line.strip()], True
    ids = [token for piece in encoder.chain_ids(encoder.step_ids([list(steps)])[0]) for token in piece]
    if model.config.position_limit and len(prompt + ids) > model.config.position_limit:
        raise ValueError(f"a prompt and its steps take {len(prompt + ids)} tokens, over the model's position limit")
    question.chain = [model.tokenizer.decode([token]) for token in ids]
    embeds = model.embed(torch.tensor([prompt + ids], device=model.device))
    return IncrementalDecoder(model.runner, DynamicCache(config=model.config)).feed(embeds)[0, len(prompt) :]


def _add_pmps(model: LatentForCausalLM, result: Inspection, latents: list[Tensor], chains: list[Tensor]) -> None:
    assert model.pmps is not None
    if model.pmps.projector is not None and not model.pmps.get_buffer("projector.1.running_mean").any():
        result.warnings.append("This model was not trained with PMPS, so it has no match or prototypes to show.")
        return
    # Training normalises latents and chain tokens apart, by the batch. The running statistics mix the two.
    pmps = copy.deepcopy(model.pmps).train()
    scores, masks, codes = {}, {}, {}
    for name, states in (("latents", latents), ("chain tokens", chains)):
        masks[name] = pad_sequence([torch.ones(len(x), dtype=torch.bool) for x in states], batch_first=True).to(
            model.device
        )
        scores[name] = pmps.scores(pad_sequence(states, batch_first=True).to(model.device), masks[name])
        codes[name] = pmps.codes(scores[name], masks[name])
        # Nearest prototypes, since Sinkhorn's codes are balanced by construction and would hide a collapse.
        nearest = scores[name][masks[name]].argmax(-1)
        if len(nearest):
            usage = nearest.bincount(minlength=scores[name].shape[-1]) / len(nearest)
            result.usage[name], spread = usage.tolist(), float(torch.special.entr(usage).sum().exp())
            if len(nearest) > 2 and spread < max(
                1.5, COLLAPSE_SHARE * min(len(usage), len(nearest), MOST_EXPECTED_PROTOTYPES)
            ):
                result.warnings.append(f"Collapse: the {name} use about {spread:.1f} of {len(usage)} prototypes.")
    weights = pmps.match(codes["latents"], codes["chain tokens"], masks["latents"], masks["chain tokens"])[0]
    for question, rows in zip([asked for asked in result.questions if asked.latents], weights, strict=True):
        question.match = rows[: len(question.chain)].T.tolist() if question.chain else []
