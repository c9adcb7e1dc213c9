"""Write a checkpoint in another form, or convert one of CODI's or SIM-CoT's.

hf-latent export out whole                      # needs neither the base model nor peft
hf-latent export out plain --form backbone      # for tools that run no remote code
hf-latent export pytorch_model.bin out --from codi --base openai-community/gpt2
"""

from dataclasses import dataclass
from pathlib import Path

from ..engines.opening import check_exists
from ..hub.cards import describe_model, render_card
from ..hub.codi import import_codi
from ..hub.exporting import FORMS, check_is_free, export
from ..training.arguments import option
from .options import DTYPES, options_set
from .parser import Parser
from .terminal import say


@dataclass
class ExportOptions:
    form: str = option(FORMS[0], "backbone is the plain merged LM, which can only reason explicitly.", choices=FORMS)
    keep_adapters: bool = option(False, "Do not merge LoRA, so that it can be trained further.")
    base: str | None = option(None, "With --from: the model that the checkpoint was trained from.")
    dtype: str | None = option(None, "By default the checkpoint's own, or float32 after merging.", choices=DTYPES)
    revision: str | None = option(None, "A branch, tag or commit of a Hub checkpoint.")


def run(argv: list[str]) -> None:
    parser = Parser("export", __doc__, ExportOptions)
    parser.add_argument("checkpoint", help="A folder or Hub id; with --from, also a file.")
    parser.add_argument("output_dir", help="A new or empty folder.")
    parser.add_argument("--from", choices=["codi"], help="The checkpoint is CODI's or SIM-CoT's.")
    given_args, options = parser.parse(argv)
    folder, layout = Path(given_args.output_dir), vars(given_args)["from"]
    if bool(layout) != bool(options.base):
        raise ValueError("--from and --base go together, as in: --from codi --base openai-community/gpt2")
    if not layout:
        check_exists(given_args.checkpoint)
        export(
            given_args.checkpoint,
            folder,
            options.form,
            not options.keep_adapters,
            **options_set(options, "dtype", "revision"),
        )
    elif options.form != FORMS[0] or options.revision:
        raise ValueError(
            "--from does not take --form or --revision; download and convert first, then export the result"
        )
    else:
        check_is_free(folder)
        model = import_codi(given_args.checkpoint, options.base, **options_set(options, "dtype"))
        model = model if options.keep_adapters else model.merge_adapters()
        model.model_card = render_card(describe_model(model, folder.name))
        model.save_pretrained(folder, include_backbone=True)
        say("Its exit gates, halting head and prototypes are untrained.")
    if options.form == "backbone":
        say("This is the plain backbone: it has no latents or exits, and can only reason explicitly.")
    say(f"Wrote {folder}")
