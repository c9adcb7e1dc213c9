"""vLLM's scheduler, which keeps the placeholders and a fallback chain out of the reply, and out of `max_tokens`.

It also gathers each reply's `Evidence`. Under "auto" it holds an answer back until that is whole and confident.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from ...evaluation.predicting import NEW_TOKENS
from ...model import LatentConfig
from ...model.generation.prompts import plan_reply
from ...model.latents.options import ReasoningOptions
from ...model.trust.evidence import Assessment, Evidence, assess
from .reports import Report
from .script import ENDED, FINDINGS, RESTARTED, script_of


@dataclass
class Reply:
    """What is known of one request.

    Attributes:
        chunks: The tokens of each readable latent.
        chain: Under "auto", the tokens of a written chain, until its cue.
        found: The last `Assessment`. It is final once the request has `fallen_back`.
    """

    options: ReasoningOptions
    evidence: Evidence = field(default_factory=Evidence)
    chunks: list[list[int]] = field(default_factory=list)
    chain: list[int] | None = None
    found: Assessment | None = None
    fallen_back: bool = False

    def take(self, report: Report) -> None:
        """That of a step whose token is a placeholder."""
        evidence = self.evidence
        if report.readiness >= 0 or (report.chunk and self.chunks):
            evidence.distances.append(report.distance)
        if report.readiness >= 0 or report.chunk:
            evidence.latents, evidence.readiness = evidence.latents + 1, max(evidence.readiness, report.readiness)
        if report.chunk:
            self.chunks.append(report.chunk)
            evidence.thought_tokens += len(report.chunk)
            evidence.weakest_thought = min(evidence.weakest_thought, report.logprob)

    def assess(self, config: LatentConfig, prompt: list[int]) -> Assessment:
        """Once the thinking is over. Only the confidence can change after that."""
        evidence, cue = self.evidence, config.cue_ids or []
        if self.found is None:
            lacks_cue = bool(self.chunks) and [token for chunk in self.chunks for token in chunk][-len(cue) :] != cue
            evidence.ran_out = lacks_cue or self.options.has_run_out(evidence.latents, evidence.readiness)
            self.found = assess(config, self.options, prompt, evidence)
        elif not self.fallen_back:
            self.found = Assessment(*assess(config, self.options, None, evidence)[:2], *self.found[2:])
        return self.found


class LatentScheduler(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.script = script_of(self.vllm_config.model_config)
        self.replies: dict[str, Reply] = {}
        # What each request's next output carries to the front.
        self.unsent: dict[str, dict[str, Any]] = {}

    def add_request(self, request: Request) -> None:
        if self.script.config.is_readable and request._block_hasher is not None:
            request._block_hasher = partial(_own_hashes, request._block_hasher)
        super().add_request(request)

    def update_from_output(self, *args: Any, **kwargs: Any) -> dict[int, Any]:
        outputs = super().update_from_output(*args, **kwargs)
        for output in (output for client in outputs.values() for output in client.outputs):
            if findings := self.unsent.pop(output.request_id, None):
                output.kv_transfer_params = {FINDINGS: findings}
        self.unsent.clear()
        return outputs

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        # The one method in which the two stock schedulers differ. Which is wanted is not known when this is named.
        stock = AsyncScheduler if self.scheduler_config.async_scheduling else Scheduler
        stock._update_after_schedule(self, scheduler_output)

    def _update_request_with_output(
        self, request: Request, new_token_ids: Any, is_stale: bool = False
    ) -> tuple[list[int], bool]:
        """Take the step's one `Report`. Returns the tokens that the client gets, and whether the request has ended."""
        if (reply := self.replies.get(request.request_id)) is None:
            asked, prompt = self.script.options_for(request.sampling_params), torch.tensor([request.prompt_token_ids])
            reply = self.replies[request.request_id] = Reply(plan_reply(self.script.config, asked, prompt)[0])
        report, config, evidence = Report.read(new_token_ids[0]), self.script.config, reply.evidence
        is_placeholder = report.token == self.script.placeholder
        may_fall_back = reply.options.reasoning == "auto" and not reply.fallen_back
        if is_placeholder:
            reply.take(report)
        elif not reply.fallen_back:
            evidence.tokens.append(report.token)
            evidence.logprobs.append(report.logprob)
            # The confidence can only fall, so there is no need to wait for the end.
            if may_fall_back and reply.options.falls_back(reply.assess(config, request.prompt_token_ids).confidence):
                reply.fallen_back, reply.chain, reply.chunks, evidence.ran_out = True, [], [], False
                self._start_chain(request)
                return [], False
        request.max_tokens += is_placeholder or reply.chain is not None
        tokens, has_ended = super()._update_request_with_output(request, [report.token], is_stale)
        if is_placeholder or may_fall_back:
            tokens = evidence.tokens if has_ended and may_fall_back else []
        elif reply.chain is not None:
            tokens, has_ended = self._after_chain_token(request, reply, report.token, has_ended)
        if tokens or has_ended:
            findings = reply.assess(config, request.prompt_token_ids)._asdict() | {"ran_out": evidence.ran_out}
            self.unsent[request.request_id] = findings | ({"thought_ids": reply.chunks} if reply.chunks else {})
            reply.chunks = []
        return tokens, has_ended

    def _after_chain_token(self, request: Request, reply: Reply, token: int, has_ended: bool) -> tuple[list[int], bool]:
        """A think block's answer follows its closing tag. Another chain's is known only when the reply has ended."""
        assert reply.chain is not None
        reply.chain.append(token)
        layout, limit = self.script.config.reply_layout(), self.script.generation_config.max_new_tokens or NEW_TOKENS
        most, answer = request.sampling_params.max_tokens, layout.after_cue(reply.chain)
        if answer is not None and layout.cue_is_returned:
            reply.chain = None
            return [], has_ended
        if answer is None and has_ended and request.status == RequestStatus.FINISHED_STOPPED and not layout.cue_is_fed:
            # It was an ordinary reply.
            answer = reply.chain
        is_over = len(answer or ()) > most if has_ended else len(reply.chain) >= limit + most * (answer is not None)
        if is_over:
            request.status, has_ended = RequestStatus.FINISHED_LENGTH_CAPPED, True
        return (answer or [])[:most] if has_ended else [], has_ended

    def _start_chain(self, request: Request) -> None:
        """Take the request back to the end of its prompt, and tell its worker that it must not think again."""
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, request.arrival_time, drop_stale_output=True)
        request.drop_stale_output = True
        request.max_tokens -= request.num_output_tokens
        del request._all_token_ids[request.num_prompt_tokens :]
        request._output_token_ids.clear()
        request.truncate_block_hashes(self.hash_block_size, 0)
        self._refresh_queued_workload(request)
        self.finished_req_ids.add(RESTARTED + request.request_id)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.replies.pop(request.request_id, None)
        self.finished_req_ids.discard(RESTARTED + request.request_id)
        self.finished_req_ids.add(ENDED + request.request_id)
        return super()._free_request(request, *args, **kwargs)


def _own_hashes(stock: Callable[[Request], list[bytes]], request: Request) -> list[bytes]:
    """Two requests' placeholders may stand for other thoughts, so they share no block of the cache after the prompt."""
    salt = request.request_id.encode() if request.num_output_tokens else None
    return [block if salt is None else hashlib.sha256(block + salt).digest() for block in stock(request)]
