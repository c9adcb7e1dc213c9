"""A teacher behind an OpenAI-style endpoint. The key is read from the environment, and goes only to that endpoint."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from .replies import CUT_OFF, INSTRUCTION, REFUSED, Reply, Sampling, instructed, read_reply

# The statuses with which a server turns down one request, such as a prompt that is too long.
ROW_STATUSES = (400, 413, 422)
PROBE = "What is 1 + 1?"
REMEDIES = {
    401: "check the key in {variable}",
    403: "check the key in {variable}",
    404: "check the URL and the teacher",
}


class EndpointTeacher:
    """Sends a batch's requests side by side. After a 429, a 5xx or a lost connection it waits and tries again.

    Args:
        url: The endpoint's base, such as `http://localhost:8000/v1`.
        name: The model to ask for, and what the rows are labelled with.
        key_variable: The environment variable that holds the key, if the endpoint needs one.
        retries: How often a request is tried again before the run stops.
    """

    def __init__(self, url: str, name: str, key_variable: str = "OPENAI_API_KEY", retries: int = 8) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError("endpoint must be a URL, such as http://localhost:8000/v1")
        self.name, self.key_variable = name, key_variable
        self.client = openai.OpenAI(base_url=url, api_key=self._key() or "none", max_retries=retries)

    def _key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    def reply(self, rows: Sequence[Mapping[str, Any]], sampling: Sampling) -> list[Reply]:
        with ThreadPoolExecutor(len(rows)) as pool:
            results = list(pool.map(lambda row: self._ask(row, sampling), rows))
        if not any(isinstance(result, Reply) for result in results):
            # Either these rows are at fault, or the options or a quota are. A harmless question tells which.
            probe = self._ask({"prompt": PROBE}, sampling)
            if not isinstance(probe, Reply):
                raise OSError(f"{probe}; it has refused every request, so check the teacher's name and the options")
        return [result if isinstance(result, Reply) else Reply(fault=REFUSED) for result in results]

    def _ask(self, row: Mapping[str, Any], sampling: Sampling) -> Reply | str:
        """The reply, or why this one request was turned down."""
        messages: Any = instructed(row, INSTRUCTION if sampling.instruction is None else sampling.instruction)
        try:
            response = self.client.chat.completions.create(
                model=self.name, messages=messages, temperature=sampling.temperature, max_tokens=sampling.max_new_tokens
            )
        except openai.APIError as error:
            status = getattr(error, "status_code", None)
            # A server may echo the key that it was sent.
            said = error.message.replace(self._key(), "[key]") if self._key() else error.message
            if status in ROW_STATUSES:
                return f"the endpoint said: {said[:300]}"
            remedy = REMEDIES.get(status or 0, "run the same command later to go on").format(variable=self.key_variable)
            raise OSError(f"the endpoint failed: {said[:300]}; {remedy}. Finished rows are kept") from None
        if not getattr(response, "choices", None):
            raise OSError("the endpoint's reply has no choices; run the same command later. Finished rows are kept")
        choice = response.choices[0]
        if choice.finish_reason in ("length", "content_filter"):
            return Reply(fault=CUT_OFF)
        reasoning = getattr(choice.message, "reasoning_content", None) or getattr(choice.message, "reasoning", None)
        return read_reply(choice.message.content or "", str(reasoning or ""), sampling.answer_marker)
