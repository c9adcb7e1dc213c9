"""Where a decoding step's time goes: each kind of pass that exits make, as a share of a full one-token pass.

  python benchmarks/exit_costs.py --model outputs/exits-smollm2-instruct

At batch 1, after a prompt of 100 tokens.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from support.common import interleaved, make_parser, merged_model, ratio, report
from transformers import DynamicCache

from hf_latent.model.backbone.decoder import IncrementalDecoder
from hf_latent.model.backbone.layer_pass import LayerPass
from hf_latent.model.exits.attention import exit_states
from hf_latent.model.exits.drafts import ExitDrafter
from hf_latent.model.exits.skip import Skipper

Work = Callable[[Any], Any]


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__, "exit_costs", "outputs/exits-smollm2-instruct")
    parser.add_argument("--passes", type=int, default=12, help="Of each kind, in each repeat.")
    args = parser.parse_args()
    model = merged_model(args)
    ids = torch.arange(100, device=args.device)[None] % model.config.get_text_config().vocab_size
    primed = IncrementalDecoder(model.runner, DynamicCache(config=model.config))
    primed.feed(model.embed(ids))

    few_tokens = model.runner.prepare_few_tokens()

    def full(tokens: int, as_verified: bool = False) -> Work:
        def run(_: Any) -> None:
            layer_pass = LayerPass(few_tokens=few_tokens) if as_verified else None
            model.runner.run(ids[:, :tokens], primed.fork().advance(tokens, ids.device), layer_pass, logits=True)

        return run

    def exiting(layer: int, whole_head: bool) -> Work:
        # Every gate fires at threshold 0.
        with mock.patch.object(model.config, "exit_vocab_size", None if whole_head else model.config.exit_vocab_size):
            skipper = Skipper(model, primed, 0.0, 0.0)

        def run(_: Any) -> None:
            model.config.exit_layers, skipper.decoder = [layer], primed.fork()
            skipper.step(ids[:, :1])

        return run

    head, state = model.exit_head(), model.embed(ids[:, :1])
    contenders = {
        "1 token": full(1),
        "whole head": lambda _: model.readout(state),
        "a draft's head": lambda _: head(state),
    }
    for tokens in (2, 3, 4, 5, 7):
        contenders[f"{tokens} tokens, stock"] = full(tokens)
        contenders[f"{tokens} tokens, as verified exits run them"] = full(tokens, as_verified=True)
    if model.config.exit_map == "attention":
        layer, drafter = model.config.exit_layers[0], ExitDrafter(model, 0.0, ids.tolist())

        def draft(_: Any) -> None:
            drafter.observe(layer, exit_states(model.runner, model.config.exit_layers, ids[:, :1])[layer])
            drafter.drafts(layer, state, 0.0)
            drafter.memories[layer].drop_last([1])

        contenders["a whole draft: its layers, map and head"] = draft
    for layer in model.config.exit_layers if model.config.exit_map == "linear" else ():
        contenders[f"exit at depth {layer + 1}, whole head"] = exiting(layer, True)
        if head.ids is not None:
            contenders[f"exit at depth {layer + 1}, exit vocabulary"] = exiting(layer, False)
    times = interleaved(contenders, [None] * args.passes, args.repeats, args.device)
    report(args, {name: ratio(totals, times["1 token"]) for name, totals in times.items()})


if __name__ == "__main__":
    main()
