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
    """That of a stored run."""
    for objective in OBJECTIVES:
        if objective.name == name:
            return objective
    raise TfmError(f"This run learns '{name:.40}', which this tfm does not know. Upgrade tfm.")


def candidates(are_pairs: bool, asked: str | None = None, reward: str | None = None) -> Objectives:
    """Any two columns could be pairs, and any text a prompt, so only flags can call for those."""
    found = [own for own in OBJECTIVES if own.takes("pairs") == are_pairs]
    if not are_pairs:
        is_rewarded = reward is not None or asked == "rewards"
        found = [own for own in found if ("reward" in own.flags) == is_rewarded]
    if asked is None:
        return found
    names = {own.name: [own] for own in found}
    names["causal"] = [own for own in found if own.architectures == ("decoder",)]
    if are_pairs and asked.lower() != "pairs":
        raise UsageError("--objective is for text. Leave it out with pairs.")
    if asked.lower() not in names:
        raise UsageError(f"--objective '{asked}' is unknown. {did_you_mean(asked, names)}")
    return names[asked.lower()]


def layouts_of(objectives: Objectives) -> list[Layout]:
    return list(dict.fromkeys(layout for own in objectives for layout in own.layouts))


def fitting(objectives: Objectives, config: ModelConfig, training: bool) -> Objectives:
    """Those that can train or score this model. Training may give it a new output head."""
    return [
        own
        for own in objectives
        if config.architecture in own.architectures
        and (config.output_head == own.output_head or (training and own.new_weights))
    ]


def choose(
    corpus: Corpus, objectives: Objectives, model: tuple[str, ModelConfig] | None, training: bool
) -> type[Objective]:
    """`model` is the name and the settings of the one to be fine-tuned or scored."""
    taking = [own for own in objectives if own.takes(corpus.kind)]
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
    uses = [own.learns_from for own in fitting(OBJECTIVES, config, training)]
    remedy = f"It takes: {'; '.join(uses)}." if uses else "Use another model."
    if corpus.match and config.output_head == "language" and corpus.kind != "pairs":
        remedy += " To read one field as text, give --field."
    raise UsageError(f"{problem} {remedy}")


def check_flags(objective: type[Objective], given: Iterable[str]) -> None:
    """Refuse a flag that belongs to other objectives, and would have no effect on this one."""
    for name in given:
        owners = [own.learns_from for own in OBJECTIVES if name in own.flags]
        if owners and name not in objective.flags:
            purpose = owners[0] if len(owners) == 1 else f"{owners[0]} and the like"
            raise UsageError(
                f"--{name.replace('_', '-')} is for {purpose}, and does not apply to "
                f"{objective.learns_from}. Leave it out."
            )
