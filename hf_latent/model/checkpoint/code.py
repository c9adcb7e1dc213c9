"""The source files that ship inside a checkpoint, flattened into one folder.

Transformers finds remote code only through `from .sibling import name`. So `latents/layout.py` is saved as
`latents_layout.py`, and relative imports are rewritten to match. Code that is already flat is saved unchanged.
For this to work, a relative import must name a module, and not a package.
"""

import re
import sys
from pathlib import Path

from ..configuration_latent import LatentConfig

ENTRY_FILE = "modeling_latent.py"
RELATIVE_IMPORT = re.compile(r"^( *from )(\.+)([\w.]+)(?= import )", re.MULTILINE)


def shipped_code() -> dict[str, str]:
    """The text of the entry file and of every file that it imports, by flat file name."""
    root = Path(str(sys.modules[LatentConfig.__module__].__file__)).parent
    code: dict[str, str] = {}

    def add(path: Path) -> str:
        module = "_".join(path.relative_to(root).with_suffix("").parts)

        def flatten(match: re.Match[str]) -> str:
            keyword, dots, target = match.groups()
            return f"{keyword}.{add(path.parents[len(dots) - 1].joinpath(*target.split('.')).with_suffix('.py'))}"

        if f"{module}.py" not in code:
            code[f"{module}.py"] = RELATIVE_IMPORT.sub(flatten, path.read_text(encoding="utf-8"))
        return module

    add(root / ENTRY_FILE)
    return code
