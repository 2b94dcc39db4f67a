"""What a user may choose about a training run, by flag, TOML file or keyword.

None means "choose for me": scaling.py and recipe.py fill those in from the data, the budget and the
device. The model's settings are declared in model/config.py.
"""

import dataclasses
import functools
import math
import re
import tomllib
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from tfm.model.config import ModelConfig
from tfm.model.device import Precision, check_device_name
from tfm.model.objectives.support.settings import DataSettings, ObjectiveSettings
from tfm.model.training.presets import PRESETS
from tfm.tokenizer.common.errors import UsageError, did_you_mean
from tfm.tokenizer.common.flags import flag
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.settings import ReadSettings

DEFAULT_SECONDS = 120.0
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_LARGEST = 2**62  # so that every count fits in 64 bits


def parse_duration(text: str) -> float:
    """
    >>> parse_duration("1m30s"), parse_duration("45")
    (90.0, 45.0)
    """
    part = r"(\d+\.?\d*|\.\d+)\s*(s(?:ec)?|m(?:in)?|h|d|$)\s*"
    spelled = text.strip().lower()
    unclear = re.search(r"[hd]\s*[\d.]+$", spelled)  # 1h30 may or may not mean minutes
    if len(spelled) < 40 and re.fullmatch(f"({part})+", spelled) and not unclear:
        seconds = sum(float(n) * _UNITS[unit[:1] or "s"] for n, unit in re.findall(part, spelled))
        if seconds > 0:
            return seconds
    raise UsageError(f"--time '{text}' is not a length of time. Write it like 90s, 10m or 1h30m.")


def _setting(help: str, metavar: str | None = None, **rules: Any) -> Any:
    """`rules` may hold `choices`, the bounds `least` and `below`, and a `flag` to go by."""
    if "choices" in rules:
        help += f" One of: {', '.join(rules['choices'])}."
    return flag(None, help, metavar, **rules)


def _count(help: str, least: int = 1, below: int = _LARGEST) -> Any:
    return _setting(help, "N", least=least, below=below)


def _share(help: str) -> Any:
    return _setting(help, "SHARE", least=0, below=1)


def _choice(help: str, choices: typing.Iterable[str]) -> Any:
    return _setting(help, "NAME", choices=tuple(choices))


def _flag_of(field: dataclasses.Field[Any]) -> str:
    return field.metadata.get("flag", field.name).replace("_", "-")


def _check_rules(group: Any) -> None:
    """Check each field against the rules that it was declared with."""
    for field in dataclasses.fields(group):
        value, rules, name = getattr(group, field.name), field.metadata, _flag_of(field)
        if value is None:
            continue
        if "choices" in rules:
            object.__setattr__(group, field.name, value.lower())
            if value.lower() not in rules["choices"]:
                hint = did_you_mean(value.lower(), rules["choices"])
                raise UsageError(f"--{name} '{value}' is unknown. {hint}")
        least, below = rules.get("least"), rules.get("below", math.inf)
        if least is not None and not least <= value < below:
            upper = f" and below {below:,}" if below < _LARGEST or value >= least else ""
            raise UsageError(f"--{name} must be at least {least}{upper}, not {value}.")


class _Group:
    def __post_init__(self) -> None:
        _check_rules(self)


@dataclass(frozen=True)
class RunSettings(_Group):
    """Budget and starting point."""

    time: str | None = _setting("How long to take in all, such as 90s or 10m. Default: 2m.", "TIME")
    steps: int | None = _count("Train for this many steps instead, repeatably.")
    seed: int | None = _count("Seeds the weights and the order of the data. Default: 0.", least=0)
    preset: str | None = _choice("A published design and its training settings.", PRESETS)
    start_from: str | None = _setting("Fine-tune this model.", "MODEL", flag="from")
    lora: int | None = _setting(
        "Fine-tune only low-rank adapters, which takes less memory.", "RANK", least=1, below=1025
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time is not None:
            parse_duration(self.time)
            if self.steps is not None:
                raise UsageError("--time and --steps are two kinds of budget. Give only one.")


def _model_setting(field: dataclasses.Field[Any]) -> tuple[str, Any, Any]:
    """A field of `ModelConfig` as a setting that may be left open."""
    kind: Any = field.type
    help = field.metadata["help"]
    if choices := get_args(kind):
        return field.name, str | None, _choice(help, choices)
    if kind is int:
        return field.name, int | None, _count(help, field.metadata.get("least", 1))
    return field.name, kind | None, _share(help) if kind is float else _setting(help)


ModelSettings: Any = dataclasses.make_dataclass(
    "ModelSettings",
    [_model_setting(field) for field in dataclasses.fields(ModelConfig) if field.metadata],
    bases=(_Group,),
    namespace={"__doc__": "Model (sized for you unless given)."},
    frozen=True,
)


@dataclass(frozen=True)
class LearningSettings(_Group):
    """Learning (tuned for you unless given)."""

    optimizer: str | None = _choice("Muon with AdamW, or AdamW alone.", ("muon", "adamw"))
    lr: float | None = _setting("The highest learning rate.", "RATE", least=0)
    embedding_lr: float | None = _setting("That of embeddings, norms and biases.", "RATE", least=0)
    weight_decay: float | None = _setting("How hard weights are pulled to zero.", "RATE", least=0)
    schedule: str | None = _choice(
        "How the rate falls.", ("linear", "cosine", "inverse-root", "constant")
    )
    warmup: int | None = _count("Steps over which the rate rises at first.", least=0)
    batch_tokens: int | None = _count("Tokens in each step, over all devices.", below=2**28)
    accumulate: int | None = _count("Split each step into this many passes, to save memory.")
    clip: float | None = _setting("The longest gradient allowed; 0 is no limit.", "NORM", least=0)
    short_context: int | None = _count("Early steps mostly use windows this short.", least=2)
    label_smoothing: float | None = _share("The share of each target spread over all tokens.")
    split_tokens: float | None = _share("The share of a text's tokens shown as their two halves.")
    sampled_softmax: bool | None = _setting("Score each target against a sample of the tokens.")
    average: float | None = _share("Keep the mean weights over this last share of the steps.")


@dataclass(frozen=True)
class MachineSettings(_Group):
    """Machine and logging (these may change on --resume)."""

    device: str | None = _setting("auto, cpu, cuda, cuda:N or mps.", "NAME")
    precision: str | None = _choice("What to multiply in.", get_args(Precision))
    threads: int | None = _count("CPU threads. Default: one for each core.", below=1025)
    with_code: Path | None = _setting(
        "Run the functions in this Python file or folder in place of tfm's. See tfm learn.",
        "PATH",
        flag="with",
    )
    kernels: bool | None = _setting("--no-kernels runs the readable code alone, more slowly.")
    compile: bool | None = _setting("Use torch.compile. Default: on CUDA, for long runs.")
    checkpoint_activations: bool | None = _setting("Recompute activations, to save memory.")
    fsdp: bool | None = _setting("Under torchrun, shard the model over the devices.")
    eval_every: int | None = _count("Validate and save every N steps.")
    snapshots: int | None = _count(
        "Keep the weights at N steps, closer together early on. RUN@STEP opens one.", 2, 10_000
    )
    stop_after: int | None = _count("Save and pause at this step; --resume goes on.")
    tensorboard: bool | None = _setting("Also log to RUN/tensorboard.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_device_name(self.device or "auto")


@dataclass(frozen=True)
class Settings:
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    reading: ReadSettings = dataclasses.field(default_factory=ReadSettings)
    run: RunSettings = dataclasses.field(default_factory=RunSettings)
    model: ModelSettings = dataclasses.field(default_factory=ModelSettings)
    learning: LearningSettings = dataclasses.field(default_factory=LearningSettings)
    machine: MachineSettings = dataclasses.field(default_factory=MachineSettings)
    objective: ObjectiveSettings = dataclasses.field(default_factory=ObjectiveSettings)

    def __post_init__(self) -> None:
        _check_rules(self.objective)

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Settings":
        """From settings by name, as in `{"time": "90s", "vocab-size": 512}`."""
        known = all_settings()
        chosen: dict[str, dict[str, Any]] = {group: {} for group in _GROUPS}
        for key, value in values.items():
            name = key.lower().replace("_", "-")
            if name not in known and key.lower() in ModelConfig.__dataclass_fields__:
                raise UsageError(
                    f"'{key}' is in a model's config.json, but training cannot set it. Remove it."
                )
            if name not in known:
                raise UsageError(f"Unknown setting '{key}'. {did_you_mean(name, known)}")
            group, field, kind = known[name]
            if field.name in chosen[group]:
                raise UsageError(f"The setting '{name}' is given twice. Remove one.")
            chosen[group][field.name] = _converted(name, value, kind)
        return cls(**{group: kind(**chosen[group]) for group, kind in _GROUPS.items()})

    @classmethod
    def from_toml(cls, path: Path, notify: Notify = ignore) -> "Settings":
        """Tables such as [model] only tidy the file: a name means the same in any of them."""
        from tfm.tokenizer.readers.small_files import read_text

        try:
            tables = tomllib.loads(read_text(path, notify=notify))
            values: dict[str, Any] = {}
            for key, value in tables.items():
                inner = value if isinstance(value, dict) else {key: value}
                if twice := inner.keys() & values.keys():
                    raise UsageError(f"The setting '{min(twice)}' is given twice. Remove one.")
                values |= inner
            return cls.from_values(values)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f'{path} is not valid TOML: {error}. Write lines such as: time = "10m"'
            ) from error
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from error

    def values(self) -> dict[str, Any]:
        """Those that were given, by name."""
        groups = (getattr(self, field.name) for field in dataclasses.fields(self))
        return {name: value for group in groups for name, value in given(group).items()}

    def over(self, lower: dict[str, Any]) -> "Settings":
        """These settings, with their gaps filled from `lower`."""
        if self.run.time is not None or self.run.steps is not None:
            lower = {name: value for name, value in lower.items() if name not in ("time", "steps")}
        return Settings.from_values(lower | self.values())


_GROUPS = typing.get_type_hints(Settings)


@functools.cache  # reading the type hints takes several milliseconds
def all_settings() -> dict[str, tuple[str, dataclasses.Field[Any], type]]:
    """Each setting's group, field and type: by its name with hyphens, and by its flag."""
    found = {}
    for group, kind in _GROUPS.items():
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            for spelling in (field.name.replace("_", "-"), _flag_of(field)):
                found[spelling] = (group, field, get_args(hints[field.name])[0])
    return found


def flag_name(name: str) -> str:
    """
    >>> flag_name("batch_tokens"), flag_name("start_from")
    ('batch-tokens', 'from')
    """
    spelled = name.replace("_", "-")
    return _flag_of(all_settings()[spelled][1]) if spelled in all_settings() else spelled


def given(group: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(group).items() if value is not None}


def _converted(name: str, value: Any, kind: type) -> Any:
    if value == "":  # as a path, it would quietly mean the whole current folder
        raise UsageError(f"The setting '{name}' is empty. Give it a value, or leave it out.")
    if value is None or type(value) is kind:
        return value
    if kind is float and type(value) is int and abs(value) < _LARGEST:
        return float(value)
    if kind in (str, Path) and isinstance(value, str | Path):
        return kind(value)
    if name == "time" and type(value) in (int, float):
        return str(value)
    wanted = {int: "a whole number", float: "a number", bool: "true or false"}.get(kind, "text")
    raise UsageError(f"The setting '{name}' must be {wanted}, not {value!r:.60}.")
