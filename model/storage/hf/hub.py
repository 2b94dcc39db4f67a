"""Models by name: from the standard Hugging Face cache, or else downloaded into it."""

import re
from pathlib import Path

from tfm.model.storage.checks import check_memory
from tfm.model.storage.hf import folder as hf_folder
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify

# The oldest models are still known by the names that they had before the hub had owners.
_GPT2 = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
_BERT_SIZES = ("base", "large", "base-multilingual")
_BERT = [f"bert-{size}-{case}" for size in _BERT_SIZES for case in ("cased", "uncased")]
SHORT_NAMES = (
    {name: f"openai-community/{name}" for name in _GPT2}
    | {name: f"google-bert/{name}" for name in _BERT}
    | {"distilgpt2": "distilbert/distilgpt2"}
)

_PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_OPTIONAL = (hf_folder.GENERATION_CONFIG, hf_folder.TOKENIZER_CONFIG, hf_folder.CHAT_TEMPLATE)


def is_hub_name(name: str) -> bool:
    well_formed = re.fullmatch(f"{_PART}/{_PART}", name) and not re.search(r"--|\.\.|\.git$", name)
    return name in SHORT_NAMES or bool(well_formed)


def cached(name: str, weights: bool) -> Path | None:
    """The model's folder in the cache, if all that is needed is there. It never goes online."""
    from huggingface_hub import constants  # the rest of the library is slow to import

    for spelling in (SHORT_NAMES.get(name, name), name):
        repository = Path(constants.HF_HUB_CACHE) / f"models--{spelling.replace('/', '--')}"
        reference = repository / "refs" / "main"
        commit = reference.read_text(errors="replace").strip() if reference.is_file() else ""
        folder = repository / "snapshots" / commit
        if re.fullmatch(r"[0-9a-f]{40}", commit) and _is_complete(folder, weights):
            return folder
    return None


def download(name: str, weights: bool, notify: Notify) -> Path:
    """Fetch only the files that tfm reads. huggingface_hub draws the progress bars."""
    import huggingface_hub as hub

    repository = SHORT_NAMES.get(name, name)
    try:
        # Asked once, with no retries, so that a wrong name or a dead network is told quickly.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, hf_folder.CONFIG))
        folder = Path(hub.hf_hub_download(repository, hf_folder.CONFIG)).parent
        if weights:  # refuse now what would be refused after gigabytes
            check_memory(hf_folder.read_config(folder, name).model, name)
        notify(f"Downloading {repository} into the Hugging Face cache. This happens only once.")
        for file in _OPTIONAL:  # first, so that a folder with the other files is complete
            _fetch(repository, folder, file)
        if not _fetch(repository, folder, hf_folder.TOKENIZER):
            raise TfmError(f"{name} has no {hf_folder.TOKENIZER}. Choose a release that has one.")
        if weights:
            _fetch_weights(repository, folder, notify)
    except TfmError:
        raise
    except Exception as error:
        if (message := _explain(error, name)) is None:
            raise
        raise TfmError(message) from error
    return folder


def _is_complete(folder: Path, weights: bool) -> bool:
    needed = [hf_folder.CONFIG, hf_folder.TOKENIZER]
    if weights and not (folder / hf_folder.WEIGHTS).exists():
        index = hf_folder.member(folder, hf_folder.INDEX)
        needed += hf_folder.shard_names(index) if index.exists() else [hf_folder.WEIGHTS]
    return all((folder / name).exists() for name in needed)


def _fetch_weights(repository: str, folder: Path, notify: Notify) -> None:
    if _fetch(repository, folder, hf_folder.WEIGHTS):
        return
    if not _fetch(repository, folder, hf_folder.INDEX):
        raise TfmError(
            f"{repository} has no {hf_folder.WEIGHTS}, and tfm opens no other kind of weights: a "
            "pickle can run code. Use a safetensors release of the model."
        )
    shards = hf_folder.shard_names(folder / hf_folder.INDEX)
    for number, shard in enumerate(shards, start=1):
        notify(f"Part {number} of {len(shards)}")
        if not _fetch(repository, folder, shard):
            raise TfmError(f"{repository} lacks {shard}, which its index lists. Choose another.")


def _fetch(repository: str, folder: Path, file: str) -> bool:
    """Download a file into `folder`, which is named after its commit. False if there is none."""
    import huggingface_hub as hub

    try:
        hub.hf_hub_download(repository, file, revision=folder.name)
    except Exception as error:
        if _status(error) != 404:  # by number, since a mirror may not say what kind of 404 it is
            raise
        return False
    return True


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind a failure, if the hub answered at all."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(
        error.__cause__
    )


def _explain(error: BaseException, name: str) -> str | None:
    """What to tell the user, or None if the failure is not the hub's or the network's."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = _status(error)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then sign in "
            "with: hf auth login"
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{name} has no {hf_folder.CONFIG}. Choose a release in the transformers format."
    if status in (401, 403, 404):
        return (
            f"There is no folder '{name}', and the hub has no such model for you (HTTP {status}). "
            "Check the spelling; for a private model, sign in with: hf auth login"
        )
    if status is not None:
        return f"The hub could not serve {name} (HTTP {status}). Try again later."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"There is no folder '{name}', it is not in the cache, and HF_HUB_OFFLINE is set. "
            "Unset it to download the model once."
        )
    # The HTTP library that huggingface_hub uses differs between its versions.
    if type(error).__module__.startswith(("httpx", "httpcore", "huggingface_hub")):
        return (
            f"There is no folder '{name}', it is not in the cache, and the hub cannot be reached "
            f"({str(error)[:200] or type(error).__name__}). Check the network, then try again."
        )
    return None
