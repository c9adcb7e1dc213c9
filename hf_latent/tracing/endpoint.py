"""A teacher behind an OpenAI-style endpoint. The key is read from the environment, and goes only to that endpoint.

A 429, a 5xx, a lost connection, silence, or a reply that breaks off is tried again. If a whole batch fails, a short
question of our own tells whether the endpoint or the rows are at fault. OpenAI's reasoning models refuse `max_tokens`,
which then becomes `max_completion_tokens`, and `temperature` or `seed`, which are then left out.
"""

import logging
import os
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import openai

from .replies import CUT_OFF, INSTRUCTION, REFUSED, UNANSWERED, Reply, Sampling, instructed, read_reply, seed_for

logger = logging.getLogger(__name__)

# The statuses with which a server turns down one request, such as a prompt that is too long or was flagged.
ROW_STATUSES = (400, 403, 413, 422, 451)
# Any other `finish_reason` means that the server broke the reply off.
FINISHED = (
    None,
    "",
    "stop",
    "eos",
    "eos_token",
    "end_turn",
    "stop_sequence",
    "complete",
    "tool_calls",
    "function_call",
)
FAULTS = {"length": CUT_OFF, "max_tokens": CUT_OFF, "model_length": CUT_OFF, "content_filter": REFUSED}
UNSUPPORTED = re.compile("unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not permitted", re.IGNORECASE)
FIRST_WAIT, LONGEST_WAIT = 0.25, 8
PROBE = "What is 1 + 1?"
REMEDIES = {
    401: "check the key in {variable}",
    403: "check the key in {variable}",
    404: "check the URL and the teacher",
}


class Failure(NamedTuple):
    """A request that brought no reply, for a reason that may lie with its row alone."""

    fault: str
    said: str
    status: int = 0


class EndpointTeacher:
    """Sends a batch's requests side by side. After a 429, a 5xx or a reply that broke off it waits and tries again.

    Args:
        url: The endpoint's base, such as `http://localhost:8000/v1`.
        name: The model to ask for, and what the rows are labelled with.
        key_variable: The environment variable that holds the key, if the endpoint needs one.
        retries: How often a request is tried again.
        timeout: The seconds that the endpoint may stay silent on one request.
    """

    def __init__(
        self, url: str, name: str, key_variable: str = "OPENAI_API_KEY", retries: int = 8, timeout: float = 600
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError("endpoint must be a URL, such as http://localhost:8000/v1")
        if retries < 0 or not timeout > 0:
            raise ValueError(f"retries must be 0 or more and timeout above 0, not {retries} and {timeout}")
        self.name, self.key_variable, self.retries = name, key_variable, retries
        self.client = openai.OpenAI(base_url=url, api_key=self._key() or "none", max_retries=retries, timeout=timeout)
        self._unsupported: set[str] = set()

    def _key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    def reply(self, rows: Sequence[Mapping[str, Any]], sampling: Sampling) -> list[Reply]:
        drawn: Counter[str] = Counter()
        seeds = []
        for prompt in (str(row["prompt"]) for row in rows):
            seeds.append(seed_for(sampling.seed, prompt, drawn[prompt]))
            drawn[prompt] += 1
        with ThreadPoolExecutor(len(rows)) as pool:
            results = list(pool.map(lambda row, seed: self._ask(row, sampling, seed), rows, seeds))
        failures = [result for result in results if isinstance(result, Failure)]
        if len(failures) == len(results) or any(failure.status == 403 for failure in failures):
            # Either these rows are at fault, or the key, options or server are. A harmless question tells which.
            probe = self._ask({"prompt": PROBE}, sampling, 0)
            if isinstance(probe, Failure):
                raise self._stop(probe.said, probe.status)
        return [result if isinstance(result, Reply) else Reply(fault=result.fault) for result in results]

    def _stop(self, said: str, status: int) -> OSError:
        remedy = "run the same command later to go on"
        if status in ROW_STATUSES:
            remedy = "it has refused every request, so check the teacher's name and the options"
        remedy = REMEDIES.get(status, remedy).format(variable=self.key_variable)
        return OSError(f"the endpoint failed: {said}; {remedy}. Finished rows are kept")

    def _ask(self, row: Mapping[str, Any], sampling: Sampling, seed: int) -> Reply | Failure:
        messages = instructed(row, INSTRUCTION if sampling.instruction is None else sampling.instruction)
        for attempt in range(self.retries + 1):
            time.sleep(attempt and min(FIRST_WAIT * 2 ** (attempt - 1), LONGEST_WAIT))
            if result := self._send(messages, sampling, seed):
                return result
        return Failure(UNANSWERED, "its replies break off")

    def _send(self, messages: Any, sampling: Sampling, seed: int) -> Reply | Failure | None:
        """None for a reply that broke off. The client itself repeats a request that failed."""
        limit = "max_completion_tokens" if "max_tokens" in self._unsupported else "max_tokens"
        options: dict[str, Any] = {limit: sampling.max_new_tokens, "temperature": sampling.temperature, "seed": seed}
        options = {name: value for name, value in options.items() if name not in self._unsupported}
        try:
            response = self.client.chat.completions.with_raw_response.create(
                model=self.name, messages=messages, **options
            )
        except openai.APIError as error:
            status = getattr(error, "status_code", 0)
            # A server may echo the key that it was sent.
            said = (error.message.replace(self._key(), "[key]") if self._key() else error.message)[:300]
            named = [name for name in ("max_tokens", "temperature", "seed") if name in options and name in said]
            if status in (400, 422) and named and UNSUPPORTED.search(said):
                if named[0] not in self._unsupported | {"max_tokens"}:
                    logger.warning("%s takes no %s, so it is asked without one", self.name, named[0])
                self._unsupported.add(named[0])
                return self._send(messages, sampling, seed)
            if 0 < status < 500 and status not in (*ROW_STATUSES, 408):
                raise self._stop(said, status) from None
            return Failure(REFUSED if status in ROW_STATUSES else UNANSWERED, said, status)
        try:
            return _read_choice(response.http_response.json()["choices"][0], sampling)
        except (ValueError, LookupError, TypeError, AttributeError):
            return None


def _read_choice(choice: dict[str, Any], sampling: Sampling) -> Reply | None:
    reason = choice.get("finish_reason") and choice["finish_reason"].lower()
    if reason in FAULTS:
        return Reply(fault=FAULTS[reason])
    if reason not in FINISHED or choice.get("error"):
        return None
    message = choice["message"]
    if message.get("refusal"):
        return Reply(fault=REFUSED)
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return read_reply(_text(message.get("content")), _text(reasoning), sampling.answer_marker)


def _text(content: object) -> str:
    """Some servers give a list of parts."""
    if isinstance(content, list):
        return "".join(map(_text, content))
    return _text(content.get("text")) if isinstance(content, dict) else content if isinstance(content, str) else ""
