"""Models by name, as `owner/name` or `owner/name@revision`. huggingface_hub fetches and caches."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from tfm.model.storage.checks import check_memory
from tfm.model.storage.hf import folder as files
from tfm.model.storage.hf import tokenizer
from tfm.model.storage.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tfm.model.storage.hf.pretrained import Pretrained
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import is_disk_full, write_file
from tfm.tokenizer.common.notices import Notify, ignore

# The oldest models are still known by the names that they had before the hub had owners.
_CASES = ("cased", "uncased")
_OLD_MODELS = {
    "openai-community": ["gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"],
    "google-bert": [
        f"bert-{s}-{c}" for s in ("base", "large", "base-multilingual") for c in _CASES
    ],
    "FacebookAI": [f"{xlm}roberta-{size}" for xlm in ("", "xlm-") for size in ("base", "large")],
    "google-t5": ["t5-small", "t5-base", "t5-large"],
    "distilbert": [
        *("distilgpt2", "distilroberta-base", "distilbert-base-multilingual-cased"),
        *(f"distilbert-base-{case}" for case in _CASES),
        "distilbert-base-uncased-finetuned-sst-2-english",
    ],
}
SHORT_NAMES = {name: f"{owner}/{name}" for owner, names in _OLD_MODELS.items() for name in names}

_OPTIONAL = (
    *(files.GENERATION_CONFIG, tokenizer.TOKENIZER_CONFIG, tokenizer.CHAT_TEMPLATE),
    *(tokenizer.SPECIAL_TOKENS, tokenizer.ADDED_TOKENS),
)

Get = Callable[[str], bool]  # makes sure of a file in the model's folder; False if there is none


def is_hub_name(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    repository, at, revision = name.partition("@")
    try:
        validate_repo_id(repository)
    except ValueError:
        return False
    well_formed = not at or all(part.strip(".") for part in revision.replace("\\", "/").split("/"))
    return well_formed and ("/" in repository or repository in SHORT_NAMES)


def fetch(name: str, weights: bool, bytes_each: float, notify: Notify) -> Path:
    """The model's folder in the cache. Only files that tfm reads and the cache lacks are fetched.

    Weights that would not fit in memory at `bytes_each` are refused before they are fetched.
    """
    config = cached_config(name)
    if config is None or _gather(_is_there(config.parent), config, weights):
        return _download(name, None, weights, bytes_each, notify)
    # The model would open, but another program may have fetched only some of its optional files.
    folder = config.parent
    if unknown := [file for file in _OPTIONAL if _is_unknown(folder, file)]:
        try:
            with _explained(name):
                _require_on_hub(_repository(folder), config.name, folder.name)
            _download(name, config, False, bytes_each, ignore)
        except TfmError:
            if tokenizer.CHAT_TEMPLATE in unknown and not tokenizer.read_chat_template(folder):
                notify(
                    f"The hub cannot be asked whether the cache has all of {name}, so its chat "
                    "template or its special tokens may be missing."
                )
    return folder


def cached_config(name: str) -> Path | None:
    """The config of a model or an adapter in the cache. It never goes online."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = split_name(name)
    for spelling in (repository, name.partition("@")[0]):
        for config in (files.CONFIG, ADAPTER_CONFIG):
            found = try_to_load_from_cache(spelling, config, revision=revision)
            if isinstance(found, str):
                return Path(found)
    return None


def split_name(name: str) -> tuple[str, str | None]:
    """The repository's full name, and the revision if one is given."""
    repository, _, revision = name.partition("@")
    return SHORT_NAMES.get(repository, repository), revision or None


def _download(
    name: str, config: Path | None, weights: bool, bytes_each: float, notify: Notify
) -> Path:
    """Fetch what the cache lacks: at the commit of a cached `config`, or else at the newest."""
    from huggingface_hub import hf_hub_download

    if config is None:
        repository, revision = split_name(name)
        with _explained(name):
            found = _config_name(repository, revision)
            config = Path(hf_hub_download(repository, found, revision=revision))
    folder = config.parent  # which is named after the commit

    def get(file: str) -> bool:
        if _is_unknown(folder, file):
            with _explained(name):
                try:
                    hf_hub_download(_repository(folder), file, revision=folder.name)
                except Exception as error:
                    if _status(error) != 404:  # by number: a mirror may not say which 404 it is
                        raise
                    write_file(_absence_mark(folder, file), "")
        return (folder / file).exists()

    if weights and config.name == files.CONFIG:  # refuse now what would be refused after gigabytes
        check_memory(Pretrained(folder).config(name).model, name, bytes_each)
    notify(f"Downloading {name} into the Hugging Face cache. This happens only once.")
    if problem := _gather(get, config, weights):
        raise TfmError(f"{name} {problem}")
    return folder


def _repository(folder: Path) -> str:
    """A model's folder is CACHE/models--OWNER--NAME/snapshots/COMMIT."""
    return folder.parents[1].name.removeprefix("models--").replace("--", "/")


def _absence_mark(folder: Path, file: str) -> Path:
    """Where huggingface_hub notes that the hub has no such file."""
    return folder.parents[1] / ".no_exist" / folder.name / file


def _is_unknown(folder: Path, file: str) -> bool:
    return not (folder / file).exists() and not _absence_mark(folder, file).exists()


def _is_there(folder: Path) -> Get:
    return lambda file: (folder / file).exists()


def _require_on_hub(repository: str, file: str, revision: str | None) -> None:
    """Unlike a download, this does not retry, so that a failure is told quickly."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    get_hf_file_metadata(hf_hub_url(repository, file, revision=revision))


def _config_name(repository: str, revision: str | None) -> str:
    """A model's config or an adapter's."""
    try:
        _require_on_hub(repository, files.CONFIG, revision)
    except Exception as error:
        if _status(error) != 404:
            raise
        _require_on_hub(repository, ADAPTER_CONFIG, revision)
        return ADAPTER_CONFIG
    return files.CONFIG


def _gather(get: Get, config_path: Path, weights: bool) -> str | None:
    """Get each file that tfm reads, and say which needed one is lacking."""
    folder, config = config_path.parent, config_path.name
    for file in _OPTIONAL:
        get(file)
    if not get(tokenizer.TOKENIZER):
        bare = any(all(map(get, names)) for names in tokenizer.BARE_VOCABULARIES)
        if not bare and config == files.CONFIG:
            return f"has no {tokenizer.TOKENIZER}. Choose a release that has one."
    wanted = files.WEIGHTS if config == files.CONFIG else ADAPTER_WEIGHTS
    # An adapter is small, and says nothing about its shape until its weights are there.
    if (not weights and config == files.CONFIG) or get(wanted):
        return None
    if config == files.CONFIG and get(files.INDEX):
        shards = files.shard_names(files.member(folder, files.INDEX))
        lacking = next((shard for shard in shards if not get(shard)), None)
        return lacking and f"lacks {lacking}, which its index lists. Choose another release."
    if config == files.CONFIG and get(ADAPTER_CONFIG) and get(ADAPTER_WEIGHTS):
        return None  # an adapter that came with a copy of its base model's config
    return (
        f"has no {wanted}, and tfm opens no other kind of weights: a pickle can run code. "
        "Use a safetensors release of the model."
    )


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind a failure, if the hub answered at all."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or _status(error.__cause__)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """Around calls to huggingface_hub, which passes on whatever the libraries under it raise."""
    try:
        yield
    except TfmError:
        raise
    except Exception as error:
        raise TfmError(_explain(error, name)) from error


def _explain(error: BaseException, name: str) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status, (repository, revision) = _status(error), split_name(name)
    page = f"https://huggingface.co/{repository}"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at {page}, then sign in with: hf auth login"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision '{revision}'. Its branches are listed at {page}."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{name} has no {files.CONFIG}. Choose a release in the transformers format."
    if status in (401, 403, 404):
        what = "model or revision" if revision else "model"
        return (
            f"There is no folder '{name}', and the hub has no such {what} for you (HTTP {status}). "
            "Check the spelling; for a private model, sign in with: hf auth login"
        )
    if status is not None:
        return f"The hub could not serve {name} (HTTP {status}). Try again later."
    absent = f"There is no folder '{name}', it is not in the cache, and"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{absent} HF_HUB_OFFLINE is set. Unset it to download the model once."
    cause = str(error)[:200] or type(error).__name__
    # The HTTP library that huggingface_hub uses differs between its versions.
    if type(error).__module__.startswith(("httpx", "httpcore", "huggingface_hub")):
        return f"{absent} the hub cannot be reached ({cause}). Check the network, then try again."
    if is_disk_full(error) or isinstance(error, PermissionError):
        return f"The cache cannot take {name} ({cause}). Free some space, or set HF_HOME elsewhere."
    return (  # hf_xet, which fetches the large files, raises only Python's own errors
        f"The download of {name} failed ({cause}). Try again. If it fails again, set "
        "HF_HUB_DISABLE_XET=1 to fetch the files over plain HTTP."
    )
