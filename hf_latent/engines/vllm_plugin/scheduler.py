"""vLLM's scheduler, which keeps the placeholders and a fallback chain out of the reply, and out of `max_tokens`."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from ...evaluation.predicting import NEW_TOKENS
from .script import ENDED, script_of


class LatentScheduler(AsyncScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.script = script_of(self.vllm_config.model_config)
        # For each request that is writing its chain, the tokens so far.
        self.chains: dict[str, list[int]] = {}

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        # The one method in which the two stock schedulers differ. Which is wanted is not known when this is named.
        stock = AsyncScheduler if self.scheduler_config.async_scheduling else Scheduler
        stock._update_after_schedule(self, scheduler_output)

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        """Take the step's one token. Returns those that the client gets, and whether the request has ended."""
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
        self.finished_req_ids.add(ENDED + request.request_id)
        return super()._free_request(request, *args, **kwargs)
