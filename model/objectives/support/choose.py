"""Which objective is meant: it follows from the data's fields, the model and --objective."""

from collections.abc import Iterable, Sequence

from tfm.model.config import ModelConfig
from tfm.model.objectives.objective import Objective
from tfm.model.objectives.table import OBJECTIVES
from tfm.tokenizer.common.errors import TfmError, UsageError, did_you_mean
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.layout import Layout

Objectives = Sequence[type[Objective]]
_HEADS = {"classifier": "a classifier", "tagger": "a token tagger", "none": "a bare encoder"}


def objective_named(name: str) -> type[Objective]:
    """The objective that a stored run names."""
    for objective in OBJECTIVES:
        if objective.name == name:
            return objective
    raise TfmError(f"This run learns '{name:.40}', which this tfm does not know. Upgrade tfm.")


def candidates(are_pairs: bool, asked: str | None = None, reward: str | None = None) -> Objectives:
    """The objectives that the flags allow. `asked` and `reward` are --objective and --reward.

    Any two columns could be pairs, and any text a prompt, so only flags can call for those.
    """
    name = None if asked is None else asked.lower()
    known = [*(objective.name for objective in OBJECTIVES), "causal"]
    if name is not None and name not in known:
        raise UsageError(f"--objective '{asked}' is unknown. {did_you_mean(name, known)}")
    found = [objective for objective in OBJECTIVES if objective.takes("pairs") == are_pairs]
    if not are_pairs:
        is_rewarded = reward is not None or name == "rewards"
        found = [objective for objective in found if ("reward" in objective.flags) == is_rewarded]
    if name == "causal":  # any objective that trains only decoders
        found = [objective for objective in found if objective.architectures == ("decoder",)]
    elif name is not None:
        found = [objective for objective in found if objective.name == name]
    if found:
        return found
    if are_pairs:
        raise UsageError("--objective is for text. Leave it out with pairs.")
    if name == "pairs":
        raise UsageError("--objective pairs needs --pairs FILE, or --source and --target.")
    raise UsageError(f"--objective {name} takes no --reward. Leave out one of the two.")


def layouts_of(objectives: Objectives) -> list[Layout]:
    return list(dict.fromkeys(layout for objective in objectives for layout in objective.layouts))


def fitting(objectives: Objectives, config: ModelConfig, training: bool) -> Objectives:
    """The objectives that can train or score this model. Training may give it a new head."""
    return [
        objective
        for objective in objectives
        if config.architecture in objective.architectures
        and (config.output_head == objective.output_head or (training and objective.new_weights))
    ]


def choose(
    corpus: Corpus, objectives: Objectives, model: tuple[str, ModelConfig] | None, training: bool
) -> type[Objective]:
    """The first objective that takes this data, and that suits the model if there is one.

    `model` is the name and the settings of the model to be fine-tuned or scored.
    """
    taking = [objective for objective in objectives if objective.takes(corpus.kind)]
    if not taking:
        raise UsageError(
            f"{corpus.name} is not {objectives[0].learns_from}. Leave out --objective."
        )
    if model is None:
        if taking[0].needs_base:
            raise UsageError(
                f"{corpus.name} holds {taking[0].learns_from}, which can only improve a trained "
                "model. Add --from MODEL."
            )
        return taking[0]
    name, config = model
    if able := fitting(taking, config, training):
        return able[0]
    article = "a" if config.architecture == "decoder" else "an"
    kind = _HEADS.get(config.output_head, f"{article} {config.architecture}")
    verb = "be fine-tuned" if training else "be scored"
    problem = f"{name} is {kind}, so it cannot {verb} on {taking[0].learns_from}."
    if config.output_head != "language" and taking[0].output_head == "language":
        problem += " It has no language head."
    uses = [objective.learns_from for objective in fitting(OBJECTIVES, config, training)]
    remedy = f"It takes: {'; '.join(uses)}." if uses else "Use another model."
    if corpus.match and config.output_head == "language" and corpus.kind != "pairs":
        remedy += " To read one field as text, give --field."
    raise UsageError(f"{problem} {remedy}")


def check_flags(objective: type[Objective], given: Iterable[str]) -> None:
    """Refuse a flag that belongs to other objectives, and would have no effect on this one."""
    for name in given:
        owners = [other.learns_from for other in OBJECTIVES if name in other.flags]
        if owners and name not in objective.flags:
            purpose = owners[0] if len(owners) == 1 else f"{owners[0]} and the like"
            raise UsageError(
                f"--{name.replace('_', '-')} is for {purpose}, and does not apply to "
                f"{objective.learns_from}. Leave it out."
            )
