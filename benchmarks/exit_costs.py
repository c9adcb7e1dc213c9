"""Where a decoding step's time goes: each kind of pass that exits make, as a share of a full one-token pass.

  python benchmarks/exit_costs.py --model outputs/exits-smollm2-instruct

At batch 1, after a prompt of 100 tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
from common import interleaved, make_parser, merged_model, ratio, report
from transformers import DynamicCache

from hf_latent.model.backbone_linears import Shortcut, few_rows_shortcut, use_linear_shortcut
from hf_latent.model.backbone_stream import Stream
from hf_latent.model.exit_attention import exit_states
from hf_latent.model.exit_drafts import ExitDrafter
from hf_latent.model.exit_head import ExitHead
from hf_latent.model.exit_skip import Skipper

Work = Callable[[Any], Any]


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__, "exit_costs", "outputs/exits-smollm2-instruct")
    parser.add_argument("--passes", type=int, default=12, help="Of each kind, in each repeat.")
    args = parser.parse_args()
    model = merged_model(args)
    ids = torch.arange(100, device=args.device)[None] % model.config.get_text_config().vocab_size
    primed = Stream(model.backbone, DynamicCache(config=model.config))
    primed.feed(model.embed(ids))

    def full(tokens: int, shortcut: Shortcut | None = None) -> Work:
        def run(_: Any) -> None:
            with use_linear_shortcut(shortcut):
                model.backbone(input_ids=ids[:, :tokens], **primed.fork().advance(tokens, ids.device))

        return run

    def exiting(layer: int, whole_head: bool) -> Work:
        # Every gate fires at threshold 0.
        skipper = Skipper(model, primed, 0.0, 0.0)
        skipper.head.ids = None if whole_head else skipper.head.ids

        def run(_: Any) -> None:
            model.config.exit_layers, skipper.stream = [layer], primed.fork()
            skipper.step(ids[:, :1])

        return run

    head, state = ExitHead(model), model.embed(ids[:, :1])
    contenders = {
        "1 token": full(1),
        "whole head": lambda _: model.readout(state),
        "a draft's head": lambda _: head(state),
    }
    for tokens in (2, 3, 4, 5, 7):
        contenders[f"{tokens} tokens, stock"] = full(tokens)
        contenders[f"{tokens} tokens, as verified exits run them"] = full(tokens, few_rows_shortcut(model.backbone))
    if model.config.exit_map == "attention":
        layer, drafter = model.config.exit_layers[0], ExitDrafter(model, 0.0, ids.tolist())

        def draft(_: Any) -> None:
            drafter.observe(layer, exit_states(model, ids[:, :1])[layer])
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
