"""Conversations become examples: the chat template's ids, with a loss mask on the answers."""

from collections.abc import Iterable, Iterator

from tfm.model.inference.chat import ChatTemplate
from tfm.model.training.data.examples import Row, report_too_long
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.conversations import Conversation
from tfm.tokenizer.tokenizer import Tokenizer


def conversation_rows(
    conversations: Iterable[Conversation],
    template: ChatTemplate,
    context: int,
    notify: Notify = ignore,
) -> Iterator[Row]:
    """Each conversation up to the end of the last answer that fits into the context."""
    total = shortened = skipped = as_written = 0
    for conversation in conversations:
        if written := _as_written(conversation, template.tokenizer):
            (ids, mask), as_written = written, as_written + 1
        else:
            try:
                ids, mask = template.encode(conversation.messages)
            except TfmError as error:
                raise TfmError(f"{conversation.where}: {error}") from error
        ends = [at for at in range(2, len(ids) + 1) if mask[at - 1] and not any(mask[at : at + 1])]
        if not ends:
            raise TfmError(
                f"{conversation.where}: the chat template of {template.name} leaves out the "
                "answers, so there is nothing to learn. Use another model."
            )
        fitting = [end for end in ends if end <= context + 1]  # the last token is only a target
        total += 1
        if fitting:
            shortened += fitting != ends
            yield ids[: fitting[-1]], mask[: fitting[-1]]
        else:
            skipped += 1
    if as_written:
        notify(
            f"{as_written:,} of {total:,} records are laid out for chat already. Their markers are "
            "read as the model's special tokens."
        )
    report_too_long("conversations", total, shortened, skipped, context, notify)


def _as_written(conversation: Conversation, tokenizer: Tokenizer) -> Row | None:
    """A record that is templated already, if its markers are this tokenizer's special tokens."""
    text, markers = conversation.templated, set(conversation.markers)
    if text is None or not markers <= tokenizer.special_spellings.keys():
        return None
    found = tokenizer.locate(text, allow_special=True)
    answers = conversation.answers
    return found.ids, [any(a < end <= b for a, b in answers) for _, end in found.offsets]


def first_question(conversation: Conversation) -> str:
    return next((m["content"] for m in conversation.messages if m["role"] == "user"), "")
