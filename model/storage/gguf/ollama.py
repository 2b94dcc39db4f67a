"""Write a folder for `ollama create`: a GGUF file, and a Modelfile that says how to prompt it.

Ollama does not run the jinja template in a GGUF file. It takes the most similar of its own, which
may lack the default system message, and it samples with defaults of its own. So the Modelfile
restates the template in Go's template language, and sets every option that changes the text.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tfm.model.storage.exporting import export_folder
from tfm.model.storage.overwrite import MODELFILE_MARK, OLLAMA_EXPORT
from tfm.model.storage.run import Model
from tfm.tokenizer.common.errors import TfmError
from tfm.tokenizer.common.files import write_file
from tfm.tokenizer.common.notices import Notify, ignore

VERSION = 1
MODELFILE, WEIGHTS = OLLAMA_EXPORT.files
MOST_CONTEXT = 8_192  # Ollama reserves memory for the whole of it

# From messages to the text that calls for the next answer.
Render = Callable[[Sequence[Mapping[str, str]]], str]

_SLOT = "\ue000"  # stands for a message: a private-use character, which no template holds


@dataclass(frozen=True)
class Prompting:
    """How `tfm generate` prompts the model and samples from it."""

    temperature: float
    max_tokens: int
    render: Render | None = None  # None if it does not chat
    opening: str = ""  # what goes before the prompt if it does not chat


@dataclass(frozen=True)
class ChatLayout:
    """The fixed texts that a chat template puts around the messages."""

    opening: str  # before the first question, if no system message is given
    around_system: tuple[str, str] | None  # the same if one is; None if the template takes none
    before_answer: str
    after_answer: str
    closing: str  # after the last question

    def default_system(self) -> str | None:
        if self.around_system is None:
            return None
        before, after = map(re.escape, self.around_system)
        found = re.fullmatch(f"{before}(.+){after}", self.opening, re.DOTALL)
        return found[1] if found else None


def export_ollama(
    model: Model, folder: Path, prompting: Prompting, kind: str = "f16", notify: Notify = ignore
) -> str:
    """Write `folder`. Returns the name of the layout used."""
    from tfm.model.storage.gguf.export import export_gguf  # the gguf package is an extra

    if prompting.render is None:  # a newer Ollama would prefer the GGUF file's template to ours
        model = replace(model, chat_template=None)
    text = modelfile(model, prompting, notify)
    with export_folder(folder, OLLAMA_EXPORT) as stage:
        layout = export_gguf(model, stage / WEIGHTS, kind, notify, for_ollama=True)
        write_file(stage / MODELFILE, text)
    return layout


def model_name(folder: Path) -> str:
    """The folder's name, in the characters that Ollama allows.

    >>> model_name(Path("out/My Bot (v2)"))
    'my-bot-v2'
    """
    return "-".join(re.findall(r"[a-z0-9_]+", folder.resolve().name.lower()))[:80] or "model"


def modelfile(model: Model, prompting: Prompting, notify: Notify = ignore) -> str:
    tokenizer, specials = model.tokenizer, model.tokenizer.specials
    # Ollama adds the start token itself where the tokenizer does.
    added = tokenizer.decode(tokenizer.frame([])[:1])
    template, system = _literal(prompting.opening.removeprefix(added)) + "{{ .Prompt }}", None
    if render := prompting.render:
        layout = find_layout(lambda messages: render(messages).removeprefix(added), notify)
        template, system = _go_template(layout), layout.default_system()
    lines = [f"{MODELFILE_MARK} {VERSION}.", f"FROM ./{WEIGHTS}", f'TEMPLATE """{template}"""']
    # A Modelfile has no escapes. What it cannot quote is still in the template.
    if system and _can_quote(system):
        lines.append(f'SYSTEM """{system}"""')
    ends = dict.fromkeys(id for id in (specials.eos, *specials.extra_eos) if id is not None)
    stops = [tokenizer.decode([id]) for id in ends]
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops if stop and _can_quote(stop)]
    options = {
        "temperature": prompting.temperature,
        "num_predict": prompting.max_tokens,
        "num_ctx": min(model.config.context, MOST_CONTEXT),
        "repeat_penalty": 1,
        "top_k": 0,
        "top_p": 1,
    }
    return "\n".join([*lines, *(f"PARAMETER {key} {value}" for key, value in options.items()), ""])


def find_layout(render: Render, notify: Notify = ignore) -> ChatLayout:
    """Render conversations whose messages are all one mark, and keep what lies between."""

    def texts(*roles: str) -> list[str]:
        return render([{"role": role, "content": _SLOT} for role in roles]).split(_SLOT)

    if len(parts := texts("user", "assistant", "user")) != 4:
        raise TfmError(
            "The chat template drops or repeats messages, so it cannot be restated for Ollama. "
            "Use --format gguf, and write the Modelfile by hand."
        )
    opening, before_answer, after_answer, closing = parts
    try:
        with_system = texts("system", "user")
    except TfmError:  # it refuses a system message
        with_system = []
    around_system = (with_system[0], with_system[1]) if len(with_system) == 3 else None
    # A longer conversation must be made of the same texts.
    longer = ["user", "assistant", "user", "assistant", "user"]
    if around_system:
        longer.insert(0, "system")
    expected = [*(around_system or [opening]), *[before_answer, after_answer] * 2, closing]
    if texts(*longer) != expected or texts("user") != [opening, closing]:
        notify(
            "The chat template lays out a turn by what follows it, which the Modelfile does not. "
            "Ollama's prompts can differ from those of tfm generate --chat."
        )
    return ChatLayout(opening, around_system, before_answer, after_answer, closing)


def _go_template(layout: ChatLayout) -> str:
    opening = _literal(layout.opening)
    if layout.around_system:
        before, after = map(_literal, layout.around_system)
        given = before + "{{ .System }}" + after
        opening = "{{ if .System }}" + given + "{{ else }}" + opening + "{{ end }}"
    return "".join(
        [
            opening,
            "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{ if eq $m.Role "user" }}{{ $m.Content }}{{ if $last }}',
            _literal(layout.closing),
            '{{ end }}{{ else if eq $m.Role "assistant" }}',
            _literal(layout.before_answer),
            "{{ $m.Content }}{{ if not $last }}",
            _literal(layout.after_answer),
            "{{ end }}{{ end }}{{ end }}",
        ]
    )


def _literal(text: str) -> str:
    r"""Text that neither the Modelfile's parser nor Go's templates will read as their own.

    >>> print(_literal('a{"b'))
    a{{ "\u007b" }}{{ "\u0022" }}b
    """

    def escape(char: str) -> str:
        code = f"\\u{ord(char):04x}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08x}"
        return char if char != "{" and char != '"' and _is_kept(char) else '{{ "' + code + '" }}'

    return "".join(map(escape, text))


def _can_quote(text: str) -> bool:
    return '"""' not in text and all(map(_is_kept, text))


def _is_kept(char: str) -> bool:
    """The Modelfile's parser silently drops other characters."""
    return char.isprintable() or char == "\n"
