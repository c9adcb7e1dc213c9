"""vLLM's scheduler, which keeps the placeholders and a fallback chain out of the reply, and out of `max_tokens`."""

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from ...evaluation.predicting import NEW_TOKENS
from ...model.readable.rollout import PADDING
from .script import ENDED, THOUGHTS, script_of


class LatentScheduler(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.script = script_of(self.vllm_config.model_config)
        # For each request that is writing its chain, the tokens so far.
        self.chains: dict[str, list[int]] = {}
        # For each request with readable latents, the tokens of each; and the same, until its next output carries them.
        self.thoughts: dict[str, list[list[int]]] = {}
        self.unsent: dict[str, list[list[int]]] = {}

    def add_request(self, request: Request) -> None:
        if self.script.config.is_readable and request._block_hasher is not None:
            request._block_hasher = partial(_own_hashes, request._block_hasher)
        super().add_request(request)

    def update_from_output(self, *args: Any, **kwargs: Any) -> dict[int, Any]:
        outputs = super().update_from_output(*args, **kwargs)
        for output in (output for client in outputs.values() for output in client.outputs):
            if chunks := self.unsent.pop(output.request_id, None):
                output.kv_transfer_params = {THOUGHTS: chunks}
        self.unsent.clear()
        return outputs

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        # The one method in which the two stock schedulers differ. Which is wanted is not known when this is named.
        stock = AsyncScheduler if self.scheduler_config.async_scheduling else Scheduler
        stock._update_after_schedule(self, scheduler_output)

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        """Take the step's one token. Returns those that the client gets, and whether the request has ended."""
        if self.script.config.is_readable:
            return self._take_readable(request, new_token_ids[0], is_stale)
        (token,), chain = new_token_ids, self.chains.get(request.request_id)
        if token == self.script.fall_back:
            self._start_chain(request)
            return [], False
        if token != self.script.placeholder and chain is None:
            return super()._update_request_with_output(request, new_token_ids, is_stale)
        request.max_tokens += 1
        _, has_ended = super()._update_request_with_output(request, new_token_ids, is_stale)
        if chain is None or token == self.script.placeholder:
            return [], has_ended
        chain.append(token)
        return self._after_chain_token(request, chain, has_ended)

    def _take_readable(self, request: Request, written: Any, is_stale: bool) -> tuple[list[int], bool]:
        """`written` is a row of `ReadableReplies.advance`, which stands where vLLM expects one token."""
        (token, *chunk), chunks = written, self.thoughts.setdefault(request.request_id, [])
        is_hidden, cue = token == self.script.placeholder, self.script.config.cue_ids or []
        was_hidden = list(request.output_token_ids[-1:]) == [self.script.placeholder]
        request.max_tokens += is_hidden
        _, has_ended = super()._update_request_with_output(request, [token], is_stale)
        chunks += filter(None, [[chosen for chosen in chunk if chosen != PADDING]])
        if has_ended if is_hidden else was_hidden:
            self.unsent[request.request_id] = chunks
        if has_ended and chunks and [chosen for part in chunks for chosen in part][-len(cue) :] != cue:
            request.status = RequestStatus.FINISHED_LENGTH_CAPPED
        return [] if is_hidden else [token], has_ended

    def _after_chain_token(self, request: Request, chain: list[int], has_ended: bool) -> tuple[list[int], bool]:
        layout, limit = self.script.config.reply_layout(), self.script.generation_config.max_new_tokens or NEW_TOKENS
        if has_ended and request.status == RequestStatus.FINISHED_STOPPED and not layout.cue_is_fed:
            # It was an ordinary reply.
            if len(chain) > request.sampling_params.max_tokens:
                request.status = RequestStatus.FINISHED_LENGTH_CAPPED
            return chain[: request.sampling_params.max_tokens], True
        if layout.after_cue(chain[-len(layout.cue) :]) is not None:
            del self.chains[request.request_id]
        elif len(chain) >= limit and not has_ended:
            request.status, has_ended = RequestStatus.FINISHED_LENGTH_CAPPED, True
        return [], has_ended

    def _start_chain(self, request: Request) -> None:
        """Take the request back to the end of its prompt. Its worker has noted that it must not think again."""
        if request.status == RequestStatus.RUNNING:
            self.running.remove(request)
            self._preempt_request(request, request.arrival_time, drop_stale_output=True)
        request.drop_stale_output = True
        request.max_tokens -= request.num_output_tokens
        del request._all_token_ids[request.num_prompt_tokens :]
        request._output_token_ids.clear()
        request.truncate_block_hashes(self.hash_block_size, 0)
        self._refresh_queued_workload(request)
        self.chains[request.request_id] = []

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.chains.pop(request.request_id, None)
        self.thoughts.pop(request.request_id, None)
        self.finished_req_ids.add(ENDED + request.request_id)
        return super()._free_request(request, *args, **kwargs)


def _own_hashes(stock: Callable[[Request], list[bytes]], request: Request) -> list[bytes]:
    """Two requests' placeholders may stand for other thoughts, so they share no block of the cache after the prompt."""
    salt = request.request_id.encode() if request.num_output_tokens else None
    return [block if salt is None else hashlib.sha256(block + salt).digest() for block in stock(request)]
