"""Models by name, as `owner/name` or `owner/name@revision`. huggingface_hub fetches and caches."""

from collections.abc import Callable
from pathlib import Path

from tfm.model.storage.checks import check_memory
from tfm.model.storage.hf import folder as files
from tfm.model.storage.hf import tokenizer
from tfm.model.storage.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tfm.model.storage.hf.pretrained import Pretrained
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify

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


def cached(name: str, weights: bool) -> Path | None:
    """The model's folder in the cache, if all that is needed is there. It never goes online."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = _split(name)
    for spelling in (repository, name.partition("@")[0]):
        for config in (files.CONFIG, ADAPTER_CONFIG):
            found = try_to_load_from_cache(spelling, config, revision=revision)
            if isinstance(found, str) and _is_complete(Path(found).parent, config, weights):
                return Path(found).parent
    return None


def download(name: str, weights: bool, bytes_each: float, notify: Notify) -> Path:
    """Fetch only the files that tfm reads, if the weights would fit at `bytes_each`."""
    import huggingface_hub as hub

    repository, revision = _split(name)

    def get(file: str) -> bool:
        try:
            hub.hf_hub_download(repository, file, revision=folder.name)  # which is the commit
        except Exception as error:
            if _status(error) != 404:  # by number, since a mirror may not say which 404 it is
                raise
            return False
        return True

    try:
        config = _config_name(repository, revision)
        folder = Path(hub.hf_hub_download(repository, config, revision=revision)).parent
        if weights and config == files.CONFIG:  # refuse now what would be refused after gigabytes
            check_memory(Pretrained(folder).config(name).model, name, bytes_each)
        notify(f"Downloading {name} into the Hugging Face cache. This happens only once.")
        if problem := _gather(get, folder, config, weights):
            raise TfmError(f"{name} {problem}")
    except TfmError:
        raise
    except Exception as error:
        if (message := _explain(error, name)) is None:
            raise
        raise TfmError(message) from error
    return folder


def _split(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return SHORT_NAMES.get(repository, repository), revision or None


def _config_name(repository: str, revision: str | None) -> str:
    """A model's config or an adapter's. There are no retries, so that a failure is told quickly."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, files.CONFIG, revision=revision))
    except Exception as error:
        if _status(error) != 404:
            raise
        get_hf_file_metadata(hf_hub_url(repository, ADAPTER_CONFIG, revision=revision))
        return ADAPTER_CONFIG
    return files.CONFIG


def _is_complete(folder: Path, config: str, weights: bool) -> bool:
    return not _gather(lambda file: (folder / file).exists(), folder, config, weights)


def _gather(get: Get, folder: Path, config: str, weights: bool) -> str | None:
    """Get each file that is needed, and say what is lacking.

    Optional files come first, so that a folder which has the others is known to be complete.
    """
    for file in (files.GENERATION_CONFIG, tokenizer.TOKENIZER_CONFIG, tokenizer.CHAT_TEMPLATE):
        get(file)
    if not get(tokenizer.TOKENIZER):
        get(tokenizer.SPECIAL_TOKENS), get(tokenizer.ADDED_TOKENS)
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


def _explain(error: BaseException, name: str) -> str | None:
    """What to tell the user, or None if the failure is not the hub's or the network's."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status, (repository, revision) = _status(error), _split(name)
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
    # The HTTP library that huggingface_hub uses differs between its versions.
    if type(error).__module__.startswith(("httpx", "httpcore", "huggingface_hub")):
        cause = str(error)[:200] or type(error).__name__
        return f"{absent} the hub cannot be reached ({cause}). Check the network, then try again."
    return None
