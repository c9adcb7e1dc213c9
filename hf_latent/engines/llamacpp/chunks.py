"""The chunk decoder in NumPy, for one reply. On a small model, PyTorch's calls for a token cost a quarter of a pass."""

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from ...model.readable.codec import CORRECTION_GAIN, ChunkCodec
from ...model.readable.history import GUESS, NEWEST
from ...model.readable.writing import Chain, Choose
from .embeddings import Embeddings
from .latents import RMS_EPSILON, Vector, normed, times

# The most tokens whose vectors are kept between replies.
KNOWN_TOKENS = 8192


class ChunkStep:
    """What `ChunkWriter` does after a chunk's first token. The tests hold it to that."""

    def __init__(self, codec: ChunkCodec, embed: Embeddings) -> None:
        self.weights: dict[str, Vector] = {name: values.numpy() for name, values in codec.state_dict().items()}
        self.embed, self.ids = embed, codec.vocabulary[: codec.count_tokens()].tolist()
        self.columns = {token: column for column, token in enumerate(self.ids)}
        self.head = [self.weights[f"head.{part}"][: 2 + len(self.ids)] for part in ("weight", "bias")]
        self.known: dict[int, tuple[Vector, Vector]] = {}

    def extend(self, chain: Chain, state: Vector, threshold: float, choose: Choose | None) -> None:
        weights, state = self.weights, self._features("state", state)
        keyed = np.zeros_like(state)
        while threshold < 1 and chain.has_room:
            (tokens, match), offset = chain.history.context(), len(chain.chunks[-1]) - 1
            context = np.array([self._look_up(token)[1] for token in tokens])
            hidden = self._linear("gate.hidden", context.ravel())
            hidden += weights["gate.matches"][match] + weights["gate.offsets"][offset]
            if expit(self._linear("gate.output", np.maximum(hidden, 0))[0]) <= threshold:
                return
            newest, around = context[NEWEST], (context * weights["context_keys"]).sum(0)
            keyed += newest * weights["keys"][offset]
            x = state + newest + weights["offsets"][offset] + weights["matches"][match]
            x += self._gated("first", state, keyed, newest, around)
            logprobs = self._logprobs(normed(x + self._gated("second", x), RMS_EPSILON), tokens[GUESS], match)
            if np.exp(logprobs[column := int(logprobs.argmax())]) <= threshold:
                return
            column = int(column if choose is None else choose(torch.from_numpy(logprobs)[None]))
            chain.add(self.ids[column] if column < len(self.ids) else tokens[GUESS], float(logprobs[column]))

    def encode(self, chunk: list[int]) -> Tensor:
        embeds, features = (np.array(part) for part in zip(*map(self._look_up, chunk), strict=True))
        if len(chunk) == 1:
            return torch.from_numpy(embeds[0])
        mean, std = self.weights["token_scaler.mean"], self.weights["token_scaler.std"]
        keyed = (features * self.weights["keys"][: len(chunk)]).sum(0)
        correction = self._gated("encoder", keyed, features[-1]) * std * CORRECTION_GAIN
        return torch.from_numpy(mean + (embeds - mean).sum(0) / len(chunk) ** 0.5 + correction)

    def _logprobs(self, x: Vector, guess: int, match: int) -> Vector:
        """In the columns of `Choices`: the vocabulary, and then the guess."""
        logits = times(self.head[0], x) + self.head[1]
        choices = np.concatenate([logits[2:], logits[:1] if match else [-np.inf]], dtype=np.float32)
        if match and (column := self.columns.get(guess)) is not None:
            choices[-1], choices[column] = np.logaddexp(choices[-1], choices[column]), -np.inf
        choices -= (top := max(choices.max(), logits[1]))
        return choices - np.log(np.exp(choices).sum() + np.exp(logits[1] - top))

    def _look_up(self, token: int) -> tuple[Vector, Vector]:
        if token not in self.known:
            self.known = self.known if len(self.known) < KNOWN_TOKENS else {}
            embed = self.embed(torch.tensor([token]))[0].float().numpy()
            self.known[token] = embed, self._features("token", embed)
        return self.known[token]

    def _features(self, name: str, vector: Vector) -> Vector:
        mean, std = self.weights[f"{name}_scaler.mean"], self.weights[f"{name}_scaler.std"]
        return self._linear(name, normed((vector - mean) / std, RMS_EPSILON))

    def _linear(self, name: str, x: Vector) -> Vector:
        return times(self.weights[f"{name}.weight"], x) + self.weights[f"{name}.bias"]

    def _gated(self, name: str, *parts: Vector) -> Vector:
        joined = np.concatenate([normed(part, RMS_EPSILON) for part in parts])
        gate, value = times(self.weights[f"{name}.up.weight"], joined).reshape(2, -1)
        return times(self.weights[f"{name}.down.weight"], gate * expit(gate) * value)
