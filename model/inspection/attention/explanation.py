"""The way in to `tfm explain-attention`, for the command and the API alike."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from tfm.model.inspection.attention.history import History
from tfm.model.inspection.attention.patterns import differences
from tfm.model.inspection.attention.record import raw_weights
from tfm.model.inspection.attention.settings import AttentionSettings
from tfm.model.inspection.attention.weights import Maps, Overview, WordAttention
from tfm.model.inspection.heads import Head, Kind
from tfm.model.inspection.view import Explanation, Result, ViewInput, Views, find_view
from tfm.model.storage.loading import load_model
from tfm.tokenizer.common.errors import UsageError


@dataclass(frozen=True)
class Comparison:
    other: "AttentionExplanation"  # the same view of the second text or model
    differences: dict[Head, float]  # the largest first
    cell_by_cell: bool  # False if the lengths differ, so that only patterns could be compared


@dataclass(frozen=True, eq=False, repr=False)
class AttentionExplanation(Explanation[AttentionSettings]):
    comparison: Comparison | None = None

    @property
    def kind(self) -> Kind:
        return self.settings.kind_in(self.given.config)

    def _shared_data(self) -> dict[str, Any]:
        """`heads` holds raw weights, whatever the view and the measure."""
        given = self.given
        heads = [] if self.view == "embeddings" else self.settings.heads_in(given.config)
        record = raw_weights(given, self.kind, heads)
        data: dict[str, Any] = {
            "kind": self.kind,
            "queries": record.queries,
            "keys": record.keys,
            "generated": given.prompt.generated,
            "segments": given.prompt.segments,
            "sinks": record.sinks,
            "heads": {str(head): matrix for head, matrix in record.weights.items()},
        }
        if self.comparison is not None:
            data["compared"] = self.comparison.other.data
            data["differences"] = {str(h): x for h, x in self.comparison.differences.items()}
        return data


def explain_attention(
    given: ViewInput, settings: AttentionSettings, views: Views
) -> AttentionExplanation:
    if not settings.compares:
        return _explain(given, settings, views)
    other = dataclasses.replace(given, results={})
    if settings.compare_model is not None:
        device = str(given.model.network.device)
        other.model = load_model(settings.compare_model, device, given.notify)
    if settings.compare is not None:  # the target belongs to the first text
        other.text = settings.compare
        other.text_settings = dataclasses.replace(given.text_settings, target=None)
    return _compared(given, other, settings, views)


def _explain(given: ViewInput, settings: AttentionSettings, views: Views) -> AttentionExplanation:
    """A view that is asked for together with --ablate shows the intact model."""
    view = settings.implied_view or _default_view(given, settings)
    names = dict.fromkeys([view, "ablation"] if settings.ablate else [view])
    results = {name: given.compute(find_view(views, name).compute, settings) for name in names}
    return AttentionExplanation(given, settings, view, results)


def _default_view(given: ViewInput, settings: AttentionSettings) -> str:
    if settings.ablate:
        return "ablation"
    if settings.kind_in(given.config) == "cross":
        return "map"  # the translation's alignment
    return "text" if given.prompt.text.blanks else "overview"


def _compared(
    first: ViewInput, second: ViewInput, settings: AttentionSettings, views: Views
) -> AttentionExplanation:
    """The same view of the same heads in both. By default, of the head that differs most."""
    kind, asked = settings.kind_in(first.config), settings.heads_in(first.config)
    if settings.kind_in(second.config) != kind:
        raise UsageError("These models have different kinds of attention. Compare two of a kind.")
    records = raw_weights(first, kind, asked), raw_weights(second, kind, asked)
    moved = dict(sorted(differences(*records).items(), key=lambda item: -item[1]))
    shown = settings
    if settings.implied_view is None:
        shown = dataclasses.replace(settings, view="map", head=[str(next(iter(moved)))])
    elif not asked and settings.measure != "rollout" and settings.implied_view in ("map", "text"):
        chosen = leading_heads(_explain(first, settings, views).result)
        shown = dataclasses.replace(settings, head=[str(head) for head in chosen] or None)
    one = _explain(first, shown, views)
    try:
        other = dataclasses.replace(_explain(second, shown, views), settings=settings)
    except UsageError as error:  # the first had the word or the head, so say which lacks it
        raise UsageError(f"In the second of the two compared: {error}") from None
    comparison = Comparison(other, moved, records[0].allowed.shape == records[1].allowed.shape)
    return dataclasses.replace(one, settings=settings, comparison=comparison)


def leading_heads(result: Result) -> list[Head]:
    """The heads that a view puts first, if it is about single heads."""
    match result:
        case Overview():
            return [x.head for x in result.findings] or [link.head for link in result.links]
        case Maps():
            return result.labelled
        case WordAttention():
            return result.heads
        case History():
            return [result.head]
    return []
