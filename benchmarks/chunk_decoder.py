"""What the chunk decoder costs beside its backbone: the time of a token, and the new weights.

  python benchmarks/chunk_decoder.py

The weights are random, and the decoder's vocabulary is full. Its time includes the gate, the guess and the encoder, on
tokens that have not come up before. The backbone's is one cached pass with its LM head, at batch 1.
"""

import torch
from support.common import interleaved, make_parser, open_backbone, ratio, report, spread
from transformers import DynamicCache

from hf_latent import LatentForCausalLM
from hf_latent.model.backbone.decoder import IncrementalDecoder
from hf_latent.model.readable.codec import LONGEST_CHUNK
from hf_latent.model.readable.writing import Chain, ChunkWriter

PROMPT_TOKENS, TURNS = 64, 8


@torch.no_grad()
def main() -> None:
    args = make_parser(__doc__, "chunk_decoder", "qwen3-1.7b-shape").parse_args()
    torch.manual_seed(0)
    model = LatentForCausalLM.from_backbone(*open_backbone(args), latent_training="readable")
    codec, prompt = model.codec, torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), device=args.device)
    codec.vocabulary.copy_(torch.arange(len(codec.vocabulary)))
    decoder = IncrementalDecoder(model.runner, DynamicCache(config=model.config))
    state = decoder.feed(model.embed(prompt))[:, -1]

    def whole_chunk(first: int) -> None:
        # At a threshold of 0, with no cue to end it, a chunk takes every token that it can.
        chain = Chain(prompt[0, -8:].tolist(), [-1], 1, [])
        writer = ChunkWriter(codec, model.embed, 0, lambda logits: logits.softmax(1).multinomial(1)[:, 0])
        writer.write([chain], state, torch.eye(TURNS, device=args.device)[first, None].log(), [0])
        assert len(chain.tokens) == LONGEST_CHUNK

    contenders = {"chunk": whole_chunk, "pass": lambda token: decoder.feed_token(prompt.new_tensor([[token]]))}
    totals = interleaved(contenders, list(range(TURNS)), args.repeats, args.device)
    tokens = [total / TURNS / (LONGEST_CHUNK - 1) for total in totals["chunk"]]
    passes = [total / TURNS for total in totals["pass"]]
    base, added = (sum(weight.numel() for weight in part.values()) for part in model.stored_weights())
    weights = {
        "backbone": base,
        "codec": sum(weight.numel() for weight in codec.parameters()),
        "all that is added": added,
    }
    times = {"decoded token": spread(tokens), "backbone pass": spread(passes), "token / pass": ratio(tokens, passes)}
    report(args, {"seconds": times, "weights": weights | {"added / backbone": added / base}})


if __name__ == "__main__":
    main()
