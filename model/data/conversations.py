"""Conversations become examples: the chat template's ids, with a loss mask on the answers."""

from collections.abc import Iterable, Iterator

from tfm.model.data.examples import Row, report_too_long
from tfm.model.inference.chat import ChatTemplate, simple_template
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.notices import Notify, ignore
from tfm.tokenizer.readers.conversations import Conversation, Message
from tfm.tokenizer.tokenizer import Tokenizer

_REASONING = ("reasoning_content", "thinking")


def conversation_rows(
    conversations: Iterable[Conversation],
    template: ChatTemplate,
    context: int,
    notify: Notify = ignore,
) -> Iterator[Row]:
    """Each conversation up to the end of the last answer that fits into the context."""
    total = shortened = skipped = as_written = with_tools = 0
    for conversation in conversations:
        if written := _as_written(conversation, template.tokenizer):
            (ids, mask), as_written = written, as_written + 1
        elif encoded := _encoded(conversation, template):
            ids, mask = encoded
        else:
            with_tools += 1
            continue
        following = [*mask[1:], False]
        ends = [at + 1 for at in range(1, len(ids)) if mask[at] and not following[at]]  # of answers
        if not ends:
            raise TfmError(
                f"{conversation.where}: the chat template of {template.name} leaves out the "
                "answers, so there is nothing to learn. Use another model."
            )
        fitting = [end for end in ends if end <= context + 1]  # the last token is only a target
        total += 1
        if fitting:
            if fitting != ends:
                shortened += 1
            yield ids[: fitting[-1]], mask[: fitting[-1]]
        else:
            skipped += 1
    if with_tools:
        problem = f"use tools, and the chat template of {template.name} cannot lay those out"
        if not total:
            raise TfmError(
                f"All the conversations {problem}. Start --from a model that knows tools, or if "
                "none is called, give --ignore-fields tools."
            )
        notify(
            f"{with_tools:,} of {total + with_tools:,} conversations are skipped: they {problem}."
        )
    if as_written:
        notify(
            f"{as_written:,} of {total:,} records are laid out for chat already. Their markers are "
            "read as the model's special tokens."
        )
    report_too_long("conversations", total, shortened, skipped, context, notify)


def _encoded(conversation: Conversation, template: ChatTemplate) -> Row | None:
    """None if the conversation uses tools, and the template knows none."""
    messages = conversation.messages
    try:
        ignored = template.ignored_fields(messages, conversation.tools)
        if ignored & {"tool_calls", "tools"}:
            return None
        if lost := [name for message in messages for name in _lost_words(message, ignored)]:
            name = min(lost)
            raise TfmError(
                f"the chat template of {template.name} has no place for a message's '{name}'. "
                f"Start --from a model that has one, or leave it out with --ignore-fields {name}."
            )
        return template.encode(messages, conversation.tools, conversation.unscored)
    except TfmError as error:
        raise TfmError(f"{conversation.where}: {error}") from error


def _lost_words(message: Message, ignored: set[str]) -> list[str]:
    """The `ignored` fields that hold words, unless a field that is used holds the same."""
    used = [value for name, value in message.items() if name not in ignored]
    return [
        name
        for name, value in message.items()
        if value not in used and isinstance(value, str) and (" " in value or name in _REASONING)
    ]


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


def answers_of(conversation: Conversation) -> str:
    return "\n".join(m["content"] for m in conversation.messages if m["role"] == "assistant")


def template_for(model: Model | None, tokenizer: Tokenizer, notify: Notify) -> str:
    """The model's own chat template, or else tfm's simple one."""
    if model and model.chat_template:
        return model.chat_template
    if model:
        notify(f"{model.name} has no chat template, so it gets a simple one.")
    return simple_template(tokenizer)
