"""Prompts for reinforcement learning, and the function that rewards an answer to one."""

import contextlib
import functools
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfm.model.data.examples import report_too_long
from tfm.model.data.prompts import Prompter, is_chat, text_of
from tfm.tokenizer.common.errors import TfmError, UsageError
from tfm.tokenizer.common.notices import Notify, Tally, ignore
from tfm.tokenizer.corpus import Corpus
from tfm.tokenizer.readers.conversations import Message, read_prompt, read_tools
from tfm.tokenizer.readers.fields import find_named, show_fields
from tfm.tokenizer.readers.known_layouts import PROMPTS, TEXT
from tfm.tokenizer.readers.layout import Example, is_text
from tfm.tokenizer.readers.messages import as_json
from tfm.tokenizer.readers.small_files import read_text

EXACT = "exact"
LAYOUTS = tuple(replace(layout, name="prompts", takes_others=True) for layout in (*PROMPTS, *TEXT))
_ANSWERS = ("answer", "ground_truth", "solution", "target", "completion", "output", "label")
_USUAL_ANSWER_TOKENS = 32  # a sentence or two; sampling takes time in proportion
_LARGEST_REWARD = 1e15  # whose square still fits in float32
_SIGNATURE = "def reward(prompt, completion, **fields)"


@dataclass(frozen=True)
class Question:
    where: str  # the file and the record, for messages
    messages: list[Message]
    fields: dict[str, Any] = field(default_factory=dict)  # the record's others
    answer: str | None = None  # the right one, if the record says
    tools: list[Any] | None = None
    is_chat: bool = False  # the record has messages, and not just a text

    @property
    def prompt(self) -> str:
        """What the user said last."""
        return self.messages[-1]["content"]

    @property
    def text(self) -> str:
        return text_of(self.messages)


Reward = Callable[[Question, str], float]  # of an answer to the question


def read_questions(corpus: Corpus, reward: str, notify: Notify = ignore) -> list[Question]:
    if corpus.match is None:  # a plain file, with a prompt on each line
        lines = enumerate(corpus.documents(), start=1)
        questions = [Question(f"{corpus.name}, prompt {n:,}", _asked(text)) for n, text in lines]
    else:
        questions = [_read(one, corpus.settings.ignored_fields) for one in corpus.examples()]
    questions = _without_gaps(questions, reward, notify)
    names = list(dict.fromkeys(name for question in questions for name in question.fields))
    if reward == EXACT and len(names) > 1:
        answer = find_named(names, _ANSWERS)[:1]
        left_out = show_fields([name for name in names if name not in answer])
        notify(f"Answers are compared with {show_fields(answer)}. Left out: {left_out}.")
    return questions


def _without_gaps(questions: list[Question], reward: str, notify: Notify) -> list[Question]:
    first = questions[0]
    if reward == EXACT and all(question.answer is None for question in questions):
        others = f" Its others are {show_fields([*first.fields])}." if first.fields else ""
        raise TfmError(
            f"{first.where} has no 'answer' for --reward exact to compare with.{others} "
            "Add that field, or give --reward FILE.py."
        )
    whole, empty = [], Tally("record", "left out, with an empty prompt or answer")
    for question in questions:
        if question.messages and (reward != EXACT or question.answer is not None):
            whole.append(question)
        else:
            empty.add(question.where)
    if not whole:
        raise TfmError(f"{first.where} has no prompt or no answer, like all others. Fill them in.")
    empty.report(notify)
    return whole


def answer_room(
    questions: Sequence[Question], prompter: Prompter, reward: str, context: int
) -> int:
    """The default of --max-tokens: enough for the answers, if that leaves room for the prompts."""
    wanted = _USUAL_ANSWER_TOKENS
    if reward == EXACT:  # with the end token, and two to spare for another spelling
        answers = prompter.model.tokenizer.encode_batch(q.answer or "" for q in questions)
        wanted = max(map(len, answers)) + 3
    longest = max(questions, key=lambda question: len(question.text))
    return min(wanted, max(context // 2, context + 1 - len(prompter.encode(longest.messages))))


def encode_questions(
    questions: Iterable[Question], prompter: Prompter, room: int, context: int, notify: Notify
) -> list[tuple[Question, list[int]]]:
    """Those that leave `room` for an answer, each with its ids."""
    if room >= context:
        raise UsageError(f"--max-tokens leaves no room for a prompt. Keep it below {context:,}.")
    encoded = [(one, prompter.encode(one.messages, one.tools)) for one in questions]
    fitting = [(one, ids) for one, ids in encoded if len(ids) + room <= context + 1]
    noun = f"prompts, with {room:,} tokens to answer in (--max-tokens),"
    report_too_long(noun, len(encoded), 0, len(encoded) - len(fitting), context, notify)
    return fitting


def stops_for(questions: Iterable[Question], prompter: Prompter, reward: str) -> list[str] | None:
    """A model that learned running text never ends by itself, so a one-line answer ends there."""
    if reward != EXACT or prompter.template:
        return None
    return None if any("\n" in (q.answer or "").strip() for q in questions) else ["\n"]


def load_reward(name: str) -> Reward:
    """For `exact` or the path of a Python file, which is then run."""
    if name == EXACT:
        return exact
    path = Path(name)
    if path.suffix.lower() != ".py":
        raise UsageError(f"--reward '{name}' is unknown. Give exact, or a file that ends in .py.")
    if not path.is_file():
        raise TfmError(f"{path} does not exist. Check the path.")
    return _file_reward(path, path.resolve(), read_text(path))


def reward_checksum(name: str) -> int:
    """By which a resumed run notices that its reward is another, or was edited."""
    return 0 if name == EXACT else zlib.crc32(read_text(Path(name)).encode())


def exact(question: Question, completion: str) -> float:
    """1 for the right answer, whatever spaces stand around it, and 0 for any other."""
    return 1.0 if completion.strip() == (question.answer or "").strip() else 0.0


@functools.lru_cache(maxsize=1)  # a file may be slow to run, as when it loads a model
def _file_reward(path: Path, full_path: Path, code: str) -> Reward:
    names: dict[str, Any] = {"__name__": __name__, "__file__": str(full_path)}
    sys.path.append(str(full_path.parent))  # so that it can import the files beside it
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(code, full_path, "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        raise TfmError(f"{_failure(path, full_path, error)}. Mend the file.") from error
    finally:
        sys.path.remove(str(full_path.parent))
    if not callable(function := names.get("reward")):
        raise TfmError(f"{path} has no function called reward. Add one: {_SIGNATURE}")
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    taken = {"prompt", "completion", *list(parameters)[:2]}

    def reward(question: Question, completion: str) -> float:
        fields = {
            name: value
            for name, value in question.fields.items()
            if name not in taken and (takes_all or name in parameters)
        }
        about = f"for the answer {completion!r:.80} to {question.where}"
        try:
            with contextlib.redirect_stdout(sys.stderr):  # stdout may be for --json
                value = function(question.prompt, completion, **fields)
        except (Exception, SystemExit) as error:
            raise TfmError(f"{_failure(path, full_path, error)} {about}.") from error
        if getattr(value, "ndim", None) == 0:  # of numpy or torch
            value = value.item()
        if not (isinstance(value, int | float) and abs(value) < _LARGEST_REWARD):
            raise TfmError(
                f"{path}: reward returned {value!r:.40} {about}. It must return a number between "
                f"-{_LARGEST_REWARD:g} and {_LARGEST_REWARD:g}."
            )
        return float(value)

    return reward


def _failure(path: Path, full_path: Path, error: BaseException) -> str:
    """Such as: check.py, line 3 raised KeyError ('answer')"""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(full_path)]
    place = f"{path}, line {lines[-1]}" if lines else str(path)
    return f"{place} raised {type(error).__name__} ({error!s:.200})"


def _read(example: Example, ignored: Sequence[str]) -> Question:
    text, others = example.get("text"), example.others
    messages = _asked(text) if text else read_prompt(example, ignored)
    chats = bool(example.get("messages")) or not all(map(is_text, example.get("prompt") or []))
    if messages and messages[-1]["role"] == "assistant":  # a conversation, with its right answer
        others = {"answer": messages.pop()["content"]} | others
    answers = (others[name] for name in find_named([*others], _ANSWERS))
    # A number is compared as the file spelled it, and true or false as JSON spells them.
    spelled = (str(one).lower() if isinstance(one, bool) else one for one in answers)
    answer = next((str(one) for one in spelled if is_text(one) and one.strip()), None)
    tools = read_tools(example)
    chats = chats or is_chat(messages) or bool(tools)
    return Question(example.where, messages, as_json(others), answer, tools, chats)


def _asked(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]
