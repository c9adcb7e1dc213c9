"""lm-eval's model `hf_latent`: its `hf` model, with `loglikelihood` tasks scored through the latents.

lm-eval has no plugins, so import this module before `simple_evaluate`, or run its command through this one:

    python -m hf_latent.lm_eval --model hf_latent --model_args pretrained=out --tasks my_task.yaml
"""

from typing import Any

from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from .evaluation.choices import score_pairs

DEFAULT_BATCH_SIZE = 16


@register_model("hf_latent")
class LatentLM(HFLM):
    """A request's context is the prompt, and its continuation the answer. Takes the arguments of `HFLM`."""

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """Score each request's continuation after the latents.

        Args:
            requests: Each has a context and a continuation.
            disable_tqdm: Unused.

        Returns:
            Each continuation's log-probability, and whether greedy decoding would write it.
        """
        if not all(request.args[0] for request in requests):
            raise ValueError("a request has no context, so the latents have no question; use --model hf for this task")
        # Encoded apart, as in training. A chat template has written its own special tokens.
        is_bare = self.model.config.prompt_format != "chat" and not self.chat_template_was_applied
        pairs = [
            (
                self.tok_encode(context, add_special_tokens=is_bare),
                self.tok_encode(self._spaced(text), add_special_tokens=False),
            )
            for context, text in (request.args for request in requests)
        ]
        size = self.batch_size if isinstance(self.batch_size, int) else DEFAULT_BATCH_SIZE
        results = [(logprob, is_greedy) for logprob, is_greedy, _ in score_pairs(self.model, pairs, size)]
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", request.args, result)
        return results

    chat_template_was_applied = False

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> str:
        self.chat_template_was_applied = True
        return super().apply_chat_template(*args, **kwargs)

    def _spaced(self, continuation: str) -> str:
        """One space leads the answer, unless the cue ends in white space."""
        cue = self.model.config.cue
        return continuation if not cue else " " * (not cue[-1].isspace()) + continuation.lstrip(" ")


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
