"""The layouts in which people commonly keep training data.

An objective names the ones that it learns from, or declares its own. Records in one of these
layouts are refused by name where no objective takes them, and are never read as something else.
"""

from dataclasses import replace
from typing import Any

from tfm.tokenizer.readers.layout import Layout, Role, is_anything, is_text
from tfm.tokenizer.readers.messages import REASONING, VERDICTS, is_message, is_turns, is_verdict
from tfm.tokenizer.readers.templated import is_templated


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _is_texts(value: Any) -> bool:
    return is_text(value) or (_is_list(value) and all(map(is_text, value)))


def is_content(value: Any) -> bool:
    """Text, or what a chat layout puts in its place: a message, or a list of them."""
    return is_text(value) or is_message(value) or is_turns(value)


def _optional(*roles: Role) -> tuple[Role, ...]:
    return tuple(replace(role, optional=True, guess=False) for role in roles)


_DOCUMENT = _names("text content body document article story")
_TEXT = Role("text", (*_DOCUMENT, "sentence", "prompt", "message"), flag="field", guess=True)
TEXT = (Layout("text", (_TEXT,)),)

# Conversations. conversations.py puts the roles together: the system message, the history, the
# messages, the prompts followed by their contexts as one user's turn, and the answer.
_MESSAGES = Role(
    "messages",
    _names("messages conversations conversation dialogue dialog turns chat chat_messages contents"),
    accepts=is_turns,
    guess=True,
)
_PROMPT = Role(
    "prompt",
    _names("instruction prompt question questions question_text query q problem input human"),
    accepts=is_content,
    several=True,
)
_ANSWER = Role(
    "answer",
    _names("""
        output completion response answer answers answer_text answers.text reply solution
        assistant a
    """),
    accepts=is_content,
)
_AROUND_THE_PROMPT = _optional(
    Role(
        "context",
        (*_names("context contexts passage passages paragraph background"), *_DOCUMENT),
        accepts=_is_texts,
        several=True,
    ),
    Role(
        "system",
        _names("system system_prompt system_message system_instruction system_instruction.parts"),
        accepts=is_anything,
    ),
    Role("history", ("history",), accepts=_is_list),
    Role("tools", ("tools", "functions"), accepts=is_anything),
)
# For layouts of other objectives that begin with a prompt: `conversations.read_prompt` reads them.
PROMPT_ROLES = (*_optional(_MESSAGES, _PROMPT), *_AROUND_THE_PROMPT)

_VERDICT = Role("verdict", VERDICTS, optional=True, accepts=is_verdict)
_ANY_CHAT = (*_AROUND_THE_PROMPT, *_optional(Role("reasoning", REASONING)), _VERDICT)


def _conversations(*roles: Role, ignores: tuple[str, ...] = ()) -> Layout:
    return Layout("conversations", (*roles, *_ANY_CHAT), ignores)


_ASSISTANT = ("assistant", "bot")
CONVERSATIONS = (
    # A chat service gives each conversation a title, which nobody said in it.
    _conversations(_MESSAGES, *_optional(_PROMPT, _ANSWER), ignores=("title", "name")),
    _conversations(_PROMPT, _ANSWER, *_optional(_MESSAGES)),
    _conversations(replace(_PROMPT, fields=("context",)), _ANSWER),
    # Beside any answer but the assistant's, a "user" column holds people's names.
    _conversations(replace(_PROMPT, fields=("user",)), replace(_ANSWER, fields=_ASSISTANT)),
    Layout("conversations", (Role("templated", _DOCUMENT, accepts=is_templated), _VERDICT)),
)

# What `generate --input` reads: a prompt, perhaps beside the answer that is expected.
PROMPTS = (
    Layout("prompts", (_MESSAGES, *_optional(_PROMPT), *_AROUND_THE_PROMPT)),
    Layout("prompts", (_PROMPT, *_AROUND_THE_PROMPT)),
)


def _pairs(source: tuple[str, ...], target: tuple[str, ...], guess: bool = False) -> Layout:
    sides = (
        Role("source", source, flag="source_field", guess=guess),
        Role("target", target, flag="target_field", guess=guess),
    )
    return Layout("pairs", sides)


_SOURCE = _names("source src source_text source_sentence")
_TARGET = _names("target tgt trg target_text target_sentence")
_INPUT = _names(
    "input inputs input_text prompt question instruction query original text article from"
)
_OUTPUT = _names(
    "output outputs output_text completion answer response reply translation summary to"
)
# Names go in pairs. Beside "question" and "answer", a "source" says where they were found.
PAIRS = (
    _pairs(_SOURCE, _TARGET),
    _pairs(_INPUT, _TARGET + _OUTPUT),
    _pairs(_SOURCE + _INPUT, _TARGET + _OUTPUT, guess=True),
)

LABELS = (
    Layout(
        "labels",
        (
            replace(_TEXT, fields=(*_names("sentence1 text1 text_a premise"), *_TEXT.fields)),
            Role("text_pair", _names("sentence2 text2 text_b hypothesis"), True, guess=True),
            Role("label", ("label", "labels"), flag="label"),
        ),
        ignores=("label_text", "label_name", "label_id"),
    ),
)

PREFERENCES = (
    Layout(
        "preferences",
        (
            Role(
                "chosen",
                _names("chosen chosen_response response_chosen preferred_output"),
                accepts=is_content,
            ),
            Role(
                "rejected",
                _names("rejected rejected_response response_rejected non_preferred_output"),
                accepts=is_content,
            ),
            *PROMPT_ROLES,
        ),
        # The answer for chat tuning, and the scores from which the choice was made.
        ignores=_names("output score_chosen score_rejected chosen_rating rejected_rating"),
    ),
)

_QUESTION = Role("question", _names("question question.stem query ctx prompt goal"), guess=True)
_CORRECT = Role("answer", _names("answer answer_key gold label correct answer_index target"))
_OPTIONS = _names("choices choices.text options endings")
_LETTERED = tuple(f"{word}{letter}" for word in ("", "option", "choice") for letter in "abcdefgh")
CHOICES = (
    Layout(
        "choices",
        (
            _QUESTION,
            Role("choices", _OPTIONS, accepts=is_anything),
            _CORRECT,
            Role("marks", ("choices.label",), optional=True, accepts=is_anything),  # ARC's
            Role("hellaswag", _names("ctx_a ctx_b activity_label"), optional=True, several=True),
        ),
    ),
    Layout(
        "choices",
        (
            _QUESTION,
            Role("first_choice", ("a", "option_a", "choice_a")),
            Role("other_choices", _LETTERED, several=True),
            _CORRECT,
        ),
    ),
)

KNOWN = (*CONVERSATIONS, *PREFERENCES, *CHOICES, *LABELS, *TEXT)
# How messages name the records of each layout.
DESCRIPTIONS = {
    "text": "plain texts",
    "labels": "texts with labels",
    "choices": "multiple-choice questions",
}
