"""A teacher in this process: one of our checkpoints, which writes its chain, or any other causal LM."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..data.encoding import Encoder
from ..data.reading.answers import working_steps
from ..data.reading.fields import split_steps
from ..evaluation.plain_model import answers_after
from ..evaluation.predicting import Prediction, predict_ids
from ..model import LatentForCausalLM
from .replies import CUT_OFF, INSTRUCTION, REFUSED, UNREADABLE, Reply, Sampling, instructed, read_reply


class LocalTeacher:
    """Samples from a loaded model.

    Args:
        model: A checkpoint of ours, or a plain causal LM wrapped with `num_latent_steps=0`.
        name: What the rows are labelled with.
    """

    def __init__(self, model: LatentForCausalLM, name: str) -> None:
        self.model, self.name, self.encoder = model, name, Encoder(model.tokenizer, model.config)

    def reply(self, rows: Sequence[Mapping[str, Any]], sampling: Sampling) -> list[Reply]:
        config = self.model.config
        instruction = ("" if config.cue else INSTRUCTION) if sampling.instruction is None else sampling.instruction
        asked = [{**row, "prompt": instructed(row, instruction)} if instruction else row for row in rows]
        prompts = self.encoder.prompt_ids(asked)
        fitting = [index for index, ids in enumerate(prompts) if len(ids) < (config.position_limit or len(ids) + 1)]
        replies = dict(
            zip(fitting, self._sample_rows([prompts[i] for i in fitting], sampling) if fitting else [], strict=True)
        )
        return [replies.get(index, Reply(fault=REFUSED)) for index in range(len(rows))]

    def _sample_rows(self, prompts: list[list[int]], sampling: Sampling) -> list[Reply]:
        options: dict[str, Any] = {"reasoning": "explicit", "early_exit": "off", "do_sample": sampling.temperature > 0}
        # The engine's batches depend on timing, and so would what each row draws.
        options |= {"temperature": sampling.temperature, "continuous_batching": False} if sampling.temperature else {}
        written = predict_ids(
            self.model, self.model.tokenizer, prompts, max_new_tokens=sampling.max_new_tokens, **options
        )
        replies = [
            Reply(fault=CUT_OFF) if prediction.cut_off else self._read(prediction, sampling) for prediction in written
        ]
        # A small model often ends without stating its answer. It is then asked for it.
        unstated = [i for i, reply in enumerate(replies) if reply.fault == UNREADABLE and not self.model.config.cue]
        if unstated:
            stated = answers_after(self.model, [prompts[i] for i in unstated], [written[i] for i in unstated])
            for index, prediction in zip(unstated, stated, strict=True):
                steps = working_steps(prediction.text, None)
                replies[index] = Reply(steps, prediction.answer) if steps and prediction.answer else replies[index]
        return replies

    def _read(self, written: Prediction, sampling: Sampling) -> Reply:
        if not self.encoder.cue:
            return read_reply(written.text, marker=sampling.answer_marker)
        opener = self.model.tokenizer.decode(self.encoder.think_open_ids)
        chain = written.text.removeprefix(opener).rpartition(self.encoder.cue.strip() or self.encoder.cue)[0]
        steps = split_steps(chain, None, by_lines=True)
        return Reply(steps, written.answer) if steps and written.answer else Reply(fault=UNREADABLE)
