"""CODI's training step, written plainly from its description, as a baseline for train_step.py.

The teacher reads the whole row twice, once without gradient for the distillation targets. The student makes its own
pass over the prompt. Every pass computes logits at every position.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hf_latent.training.step.sequences import IGNORED, mask_of, pad


def written_batch(rows: list[dict[str, list[int]]], device: str) -> dict[str, Tensor]:
    """Prompt, chain, cue and answer, padded on the right as usual, with labels after the prompt."""
    texts = [row["prompt"] + row["chain"] + row["cue"] + row["answer"] for row in rows]
    labels = [
        [IGNORED] * len(row["prompt"]) + text[len(row["prompt"]) :] for row, text in zip(rows, texts, strict=True)
    ]
    batch = {"input_ids": pad(texts, 0), "attention_mask": mask_of(texts), "labels": pad(labels, IGNORED)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def codi_loss(lm: Any, thinker: nn.Module, latents: int, rows: list[dict[str, list[int]]], device: str) -> Tensor:
    written, embed, every_row = written_batch(rows, device), lm.get_input_embeddings(), range(len(rows))
    anchors = [len(row["prompt"] + row["chain"] + row["cue"]) - 1 for row in rows]
    with torch.no_grad():
        layers = lm(
            written["input_ids"], attention_mask=written["attention_mask"], output_hidden_states=True
        ).hidden_states
        targets = [layer[every_row, anchors] for layer in layers[1:]]
    teacher = lm(**written).loss

    def marker(vector: Any) -> Tensor:
        return vector.to(embed.weight.dtype).expand(len(rows), 1, -1)

    prompts = [row["prompt"] for row in rows]
    mask, cache = mask_of(prompts, "left").to(device), None

    def feed(embeds: Tensor, added: int) -> Any:
        nonlocal mask, cache
        mask = F.pad(mask, (0, added), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -embeds.shape[1] :]
        output = lm(
            inputs_embeds=embeds,
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=True,
            output_hidden_states=True,
        )
        cache = output.cache
        return output

    output = feed(torch.cat([embed(pad(prompts, 0, "left").to(device)), marker(thinker.start)], dim=1), 1)
    for _ in range(latents):
        output = feed(thinker(output.hidden_states[-1][:, -1:]).to(embed.weight.dtype), 1)
    tail = torch.cat(
        [marker(thinker.end), embed(pad([row["cue"] + row["answer"][:-1] for row in rows], 0).to(device))], dim=1
    )
    output, cue = feed(tail, tail.shape[1]), len(rows[0]["cue"])
    labels = pad([row["answer"] for row in rows], IGNORED).to(device)
    answer = F.cross_entropy(output.logits[:, cue:].flatten(0, 1).float(), labels.flatten())
    distill = [
        F.smooth_l1_loss(layer[:, cue], target) / target.std()
        for layer, target in zip(output.hidden_states[1:], targets, strict=True)
    ]
    return answer + teacher + torch.stack(distill).mean()
