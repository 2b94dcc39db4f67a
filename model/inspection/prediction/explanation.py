"""The way in: `explain_prediction`, and its result, which works out each view when it is asked."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from tfm.model.inspection.drawable import Drawable
from tfm.model.inspection.prediction import next_token
from tfm.model.inspection.prediction.ablation import ablation_effects, word_effects
from tfm.model.inspection.prediction.answers import Candidate, answer_probabilities, likeliest
from tfm.model.inspection.prediction.attribution import direct_attribution, why_no_exact_split
from tfm.model.inspection.prediction.batch import Batch
from tfm.model.inspection.prediction.case import Case, read_case
from tfm.model.inspection.prediction.circuit import Circuit, find_circuit
from tfm.model.inspection.prediction.heads import find_head, named_heads
from tfm.model.inspection.prediction.lens import Lens, logit_lens
from tfm.model.inspection.prediction.pairs import pair_cases, row_case
from tfm.model.inspection.prediction.patching import (
    Patching,
    Progress,
    activation_patching,
    unwatched,
)
from tfm.model.inspection.prediction.request import Request
from tfm.model.inspection.prediction.settings import Filters, View
from tfm.model.inspection.tokens import Tokens
from tfm.model.kernels.packed import PackedLinear
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import UsageError
from tfm.tokenizer.common.notices import Notify, ignore

LISTED = 10  # of the likeliest tokens


@dataclass(frozen=True, eq=False)
class Look:
    """One head's attention at the place of the prediction."""

    head: str
    keys: Tokens
    weights: np.ndarray


@dataclass(eq=False, repr=False)
class Prediction(Drawable):
    """Each property is computed once, on first use. `view` is the one that is drawn."""

    drawn_by: ClassVar[str] = "tfm.cli.views.prediction.report:report"

    model: Model
    request: Request
    case: Case
    view: View
    head: str | None  # whose attention is drawn; None: the strongest
    notify: Notify = ignore
    progress: Progress = unwatched

    def __repr__(self) -> str:
        return f"Prediction({self.model.name!r}, {self.answer}, view={self.view!r})"

    @property
    def answer(self) -> Candidate:
        return self.case.answer

    @property
    def versus(self) -> Candidate | None:
        return self.case.versus

    @property
    def logit_difference(self) -> float:
        """The answer's logit less that of `versus` or, without one, less the mean logit."""
        return self.case.score

    @cached_property
    def next(self) -> list[Candidate]:
        return likeliest(self.model, answer_probabilities(self.model, self.case.logits), LISTED)

    @cached_property
    def surprise(self) -> np.ndarray:
        return next_token.surprise(self.model, self.case.prompt)

    @cached_property
    def word_effects(self) -> np.ndarray:
        return word_effects(self.model, self.case)

    @cached_property
    def lens(self) -> Lens:
        return logit_lens(self.model, self.case)

    @cached_property
    def attribution(self) -> dict[str, float]:
        return direct_attribution(self.model, self.case)

    @property
    def splits_exactly(self) -> bool:
        return why_no_exact_split(self.model.config) is None

    @cached_property
    def effects(self) -> dict[str, float]:
        """What pushed for and against the answer: by attribution or, failing that, ablation."""
        return self.attribution if self.splits_exactly else ablation_effects(self.model, self.case)

    @cached_property
    def patching(self) -> Patching:
        if self.case.compare is None:
            raise UsageError("Patching needs a second text. Give one with --compare.")
        return activation_patching(self.model, self.case, self.notify, self.progress)

    @cached_property
    def circuit(self) -> Circuit:
        request = self.request
        cases = pair_cases(self.model, request.pairs(), request.reading, self.notify, self.progress)
        return find_circuit(self.model, cases, request.question.seed, self.progress)

    @property
    def ranked_heads(self) -> list[str]:
        """From the head that pushed hardest for the answer to the one that pushed against it."""
        heads = named_heads(self.model.config)
        return sorted((x for x in self.effects if x in heads), key=lambda x: -self.effects[x])

    def look(self, head: str | None = None) -> Look:
        name = head or self.head or self.ranked_heads[0]
        (sublayer, number), prompt = find_head(self.model.config, name), self.case.prompt
        point = sublayer.point("weights")
        weights = Batch.of(self.model, [prompt]).record([point])[1][point][0, number]
        # A translator's encoder has no place of prediction, so all its queries count alike.
        in_source = sublayer.kind == "encoder" and prompt.target is not None
        row = weights.mean(dim=0) if in_source else weights[prompt.place]
        keys = prompt.tokens if sublayer.kind == "decoder" else prompt.text
        return Look(name, keys, row.cpu().numpy())

    def sampling(self, filters: Filters | None = None) -> list[next_token.Filtered]:
        ids = [candidate.id for candidate in self.next]
        return next_token.filtered(self.case.logits, ids, filters or self.request.filters)

    def to_dict(self) -> dict[str, Any]:
        """What --json prints: plain Python values."""
        prompt = self.case.prompt
        data: dict[str, Any] = {"version": 1, "model": self.model.name, "view": self.view}
        data |= {"tokens": prompt.tokens.labels, "position": prompt.place}
        if prompt.target is not None:
            data["source"] = prompt.text.labels
        data |= {"next": [_plain(x) for x in self.next], "answer": _plain(self.answer)}
        if self.versus is not None:
            data["versus"] = _plain(self.versus)
        return data | {"logit_difference": self.logit_difference} | self._view_data()

    def _view_data(self) -> dict[str, Any]:
        data: dict[str, Any] = {}
        if self.model.config.labels and self.view in ("overview", "next"):
            data["word_effects"] = _listed(self.word_effects)
        elif self.view == "next":
            data["entropy"] = next_token.entropy(self.case.logits)
            data["sampling"] = [_plain(x) for x in self.sampling()]
            data["surprise"] = _listed(self.surprise)
        if self.view in ("overview", "lens"):
            data["lens"] = [_plain(layer) for layer in self.lens.layers]
            data["lens_positions"] = list(self.lens.positions)
        if self.view in ("overview", "attribution"):
            exact = self.splits_exactly or self.view == "attribution"
            data |= {"attribution": self.attribution} if exact else {"ablation": self.effects}
            look = self.look()
            data["attention"] = {"head": look.head, "weights": look.weights.tolist()}
        if self.view == "patching":
            data["compare_logit_difference"] = self.patching.compare_score
            data |= {"patching": self.patching.heads, "residual": self.patching.residual.tolist()}
        if self.view == "circuit":
            data["circuit"] = self.circuit.to_dict()
        return data


def explain_prediction(
    model: Model, request: Request, notify: Notify = ignore, progress: Progress = unwatched
) -> Prediction:
    """The asked-for view is computed here, so that drawing it is quick and cannot fail."""
    question, reading = request.question, request.reading
    if any(isinstance(module, PackedLinear) for module in model.network.modules()):
        raise UsageError("Packed weights have no gradients. Load the model without `quantize`.")
    if question.head is not None:
        find_head(model.config, question.head)
    if request.text is not None:
        asked = question.answer, question.versus, question.compare
        case = read_case(model, request.text, reading, *asked, notify)
    else:
        case = _first_case(model, request, notify)
    prediction = Prediction(model, request, case, request.view, question.head, notify, progress)
    prediction.to_dict()
    return prediction


def _plain(value: Any) -> dict[str, Any]:
    """A dataclass as JSON has it. A candidate's `name` is only for drawing."""
    return asdict(value, dict_factory=lambda items: {k: v for k, v in items if k != "name"})


def _listed(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]


def _first_case(model: Model, request: Request, notify: Notify) -> Case:
    """The example, when there is no text. A circuit skips unusable rows, so its example may too."""
    problems = []
    for row in request.rows if request.view == "circuit" else request.rows[:1]:
        try:
            return row_case(model, row, request.reading, notify)
        except UsageError as error:
            problems.append(error)
    raise problems[0]
