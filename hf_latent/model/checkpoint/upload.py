"""Uploading a checkpoint, without replacing a model card that someone has edited."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, RevisionNotFoundError

from .staging import REPLACED_FILES

CARD = "README.md"
STAMP = b"\n<!-- Written by hf_latent; an edited card is never replaced. %s -->\n"
REMEDIES = {
    401: "log in with `hf auth login`, or pass a token",
    403: "use a token that may write to this repo",
    404: "check the repo's name and revision, and that your token can see it",
    429: "the Hub is limiting requests; wait, then push again",
}


def stamp(card: bytes) -> bytes:
    return card + STAMP % hashlib.sha256(card).hexdigest()[:16].encode()


def is_as_written(card: bytes) -> bool:
    """Git on Windows changes the line ends, which is no edit."""
    card = card.replace(b"\r\n", b"\n")
    return card == stamp(card.rpartition(STAMP.partition(b"%s")[0])[0])


def is_edited(path: Path) -> bool:
    """Whether there is a card that is not exactly as this library wrote it."""
    return path.exists() and not is_as_written(path.read_bytes())


def write_card(scratch: Path, folder: Path, card: bytes) -> None:
    """Put `card` among the files in `scratch`, unless it would replace an edited one in `folder`."""
    if not is_edited(folder / CARD):
        (scratch / CARD).write_bytes(card)


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    """Turn a failure of the Hub or the network into one line with its remedy."""
    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        remedy = REMEDIES.get(status, "push again later" if status >= 500 else str(error.server_message))
        raise OSError(f"could not push to {repo_id}: HTTP {status}; {remedy}. Local files are unchanged") from error
    except Exception as error:
        # The HTTP client's own exceptions share no base class with Python's.
        if not isinstance(error, ConnectionError) and not type(error).__module__.startswith("http"):
            raise
        raise OSError(
            f"could not push to {repo_id}: the connection failed ({error}); push again. Local files are unchanged"
        ) from error


def upload(
    folder: Path,
    repo_id: str,
    *,
    token: str | bool | None = None,
    private: bool | None = None,
    revision: str | None = None,
    subfolder: str = "",
    ignore: tuple[str, ...] = (),
    **options: Any,
) -> Any:
    """Upload `folder`. `options` go to `HfApi.upload_folder`."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if not config["includes_backbone"] and Path(config["base_model_name_or_path"]).is_absolute():
        raise ValueError(
            "this checkpoint's base model is a local folder, which others cannot load; pass include_backbone=True, "
            "or push what `hf-latent export` writes"
        )
    api = HfApi(token=token)
    ignored = ["_*", "checkpoint-*", "runs/*", *ignore]
    with hub_errors(repo_id):
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if revision not in (None, "main") and not str(revision).startswith("refs/pr/"):
            api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        try:
            remote = Path(str(api.hf_hub_download(repo_id, CARD, subfolder=subfolder or None, revision=revision)))
            if is_edited(remote) and not is_edited(folder / CARD):
                ignored.append(CARD)
        except (EntryNotFoundError, RevisionNotFoundError) as error:
            # The local flavour of this error means that the Hub could not be asked.
            if not isinstance(error, HfHubHTTPError):
                raise ConnectionError("no answer about the current model card") from error
        if subfolder and not api.file_exists(repo_id, "modeling_latent.py", revision=revision):
            # Transformers looks for remote code only at a repo's root.
            api.upload_folder(repo_id=repo_id, folder_path=folder, revision=revision, allow_patterns="*.py", **options)
        return api.upload_folder(
            repo_id=repo_id,
            folder_path=folder,
            path_in_repo=subfolder,
            revision=revision,
            ignore_patterns=ignored,
            delete_patterns=REPLACED_FILES,
            **options,
        )
