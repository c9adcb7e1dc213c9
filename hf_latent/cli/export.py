"""Write a checkpoint in another form, or convert one of CODI's or SIM-CoT's.

hf-latent export out whole                      # needs neither the base model nor peft
hf-latent export out plain --form backbone      # for tools that run no remote code
hf-latent export out small --form gguf --llama_cpp llama.cpp    # for hf-latent serve
hf-latent export out for-vllm --form vllm       # for vllm serve
hf-latent export pytorch_model.bin out --from codi --base openai-community/gpt2
"""

from dataclasses import dataclass
from pathlib import Path

from ..engines.opening import check_is_no_export
from ..engines.vllm_plugin.exporting import USAGE, export_vllm
from ..hub.cards import describe_model, render_card
from ..hub.codi import import_codi
from ..hub.exporting import FORMS, check_is_free, export
from ..model.configuration_latent import CHOICES
from ..option import option
from ..terminal import say
from .options import DTYPES, options_set
from .parser import Parser

ENGINE_FORMS = ("gguf", "vllm")


@dataclass
class ExportOptions:
    form: str = option(
        FORMS[0], "backbone is the plain merged LM, which can only reason explicitly.", choices=[*FORMS, *ENGINE_FORMS]
    )
    quantize: str | None = option(
        None, "For gguf: f32, f16, q8_0, q4_k_m and so on. By default f16, which keeps the answers."
    )
    llama_cpp: str | None = option(None, "For gguf: the folder of llama.cpp's convert_hf_to_gguf.py.")
    reasoning: str | None = option(
        None, "For gguf and vllm: in place of the checkpoint's.", choices=CHOICES["reasoning"]
    )
    keep_adapters: bool = option(False, "Do not merge LoRA, so that it can be trained further.")
    base: str | None = option(None, "With --from: the model that the checkpoint was trained from.")
    dtype: str | None = option(None, "By default the checkpoint's own, or float32 after merging.", choices=DTYPES)
    revision: str | None = option(None, "A branch, tag or commit of a Hub checkpoint.")


def _for_engine(checkpoint: str, folder: Path, options: ExportOptions) -> None:
    loading = options_set(options, "dtype", "revision", "reasoning")
    if options.form == "vllm":
        export_vllm(checkpoint, folder, **loading)
        say(USAGE)
        return
    from ..engines.llamacpp.exporting import STOCK_WARNING, export_gguf

    record = export_gguf(checkpoint, folder, options.llama_cpp, options.quantize, **loading)
    say(f"In f32, llama.cpp's outputs are within {record['error']:.2%} of PyTorch's.")
    if record["quantize"] != "f32":
        say(f"To see what {record['quantize']} costs: hf-latent eval {checkpoint} {folder} TEST_FILE")
    if record["overrides"]:
        say(STOCK_WARNING)


def _check_options(options: ExportOptions) -> None:
    only_for = {"quantize": ["gguf"], "llama_cpp": ["gguf"], "reasoning": ENGINE_FORMS, "dtype": [*FORMS, "vllm"]}
    for name, forms in (only_for | {"keep_adapters": FORMS}).items():
        if getattr(options, name) and options.form not in forms:
            raise ValueError(f"--{name} is for --form {' or '.join(forms)}, and not for {options.form}; leave it out")


def run(argv: list[str]) -> None:
    parser = Parser("export", __doc__, ExportOptions)
    parser.add_argument("checkpoint", help="A folder or Hub id; with --from, also a file.")
    parser.add_argument("output_dir", help="A new or empty folder.")
    parser.add_argument("--from", choices=["codi"], help="The checkpoint is CODI's or SIM-CoT's.")
    given_args, options = parser.parse(argv)
    folder, layout = Path(given_args.output_dir), vars(given_args)["from"]
    if bool(layout) != bool(options.base):
        raise ValueError("--from and --base go together, as in: --from codi --base openai-community/gpt2")
    _check_options(options)
    if not layout:
        check_is_no_export(given_args.checkpoint, **options_set(options, "revision"))
    if not layout and options.form in ENGINE_FORMS:
        _for_engine(given_args.checkpoint, folder, options)
    elif not layout:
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
        model.model_card = render_card(describe_model(model, folder.name)).encode()
        model.save_pretrained(folder, include_backbone=True)
        say("Its exit gates, halting head and prototypes are untrained.")
    if options.form == "backbone":
        say("This is the plain backbone: it has no latents or exits, and can only reason explicitly.")
    say(f"Wrote {folder}")
