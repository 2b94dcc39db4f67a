"""`tfm export --format ollama`, refereed by Ollama itself."""

import dataclasses
import json
import shlex

import pytest

from tests.support.models import tiny_model, tiny_run, tiny_tokenizer
from tests.support.ollama import serving
from tests.support.pretrained import SMOL_INSTRUCT, pretrained_folder
from tfm.model.inference.chat import ChatTemplate, simple_template, with_default_system
from tfm.model.storage.run import save_model

pytest.importorskip("gguf")

SIMPLE = simple_template(tiny_tokenizer())
TALK = [
    {"role": "user", "content": "The dog?"},
    {"role": "assistant", "content": "It {{ bites }}."},
    {"role": "user", "content": "The man?"},
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def create(tfm, ollama, model, folder, *flags):
    """Export, and paste the first of the two commands that the export prints."""
    done = tfm("export", model, "-o", folder, "--format", "ollama", *flags)
    assert done.code == 0, done.err
    first, second = (shlex.split(line) for line in done.out.splitlines()[-2:])
    assert first[:2] == ["ollama", "create"] and second == ["ollama", "run", first[2]]
    ollama.run(*first[1:])
    return first[2]


def greedy(tfm, model, *arguments, stdin=""):
    done = tfm("generate", model, *arguments, "--temperature", 0, "--json", stdin=stdin)
    return [json.loads(line)["text"] for line in done.out.splitlines()]


def chatting_run(folder, template):
    model = tiny_model(context=256, width=32, tie_embeddings=False)
    model = dataclasses.replace(model, chat_template=template)
    save_model(model, folder)
    return model


@pytest.mark.pretrained
def test_ollama_gives_the_greedy_answers_of_an_instruct_model(tfm, ollama, tmp_path):
    pretrained_folder(SMOL_INSTRUCT)
    name, messages = create(tfm, ollama, SMOL_INSTRUCT, tmp_path / "My Bot"), []
    questions = ["Who are you?", "What is the capital of France?"]
    ours = greedy(tfm, SMOL_INSTRUCT, "--chat", "--max-tokens", 30, stdin="\n".join(questions))
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer = ollama.ask("chat", model=name, messages=messages, options={"num_predict": 30})
        messages.append(answer["message"])
    assert [message["content"] for message in messages[1::2]] == ours
    assert "SmolLM" in ours[0] and "Paris" in ours[1] and answer["done_reason"] == "stop"


@pytest.mark.parametrize(
    "template",
    [
        SIMPLE,
        with_default_system(SIMPLE, 'You are "Pip"'),
        with_default_system(SIMPLE, 'a"""\nPARAMETER seed 1\n{{ .Prompt }}\t\\n é 🙂 {'),
    ],
    ids=["simple", "system", "awkward"],
)
def test_ollama_builds_the_prompts_that_the_template_gives(tfm, ollama, tmp_path, template):
    ours = ChatTemplate.of(chatting_run(tmp_path / "run", template))
    name = create(tfm, ollama, tmp_path / "run", tmp_path / "bot")
    for messages in (TALK[:1], TALK, [{"role": "system", "content": "Be brief."}, *TALK]):
        shown = ollama.ask("chat", model=name, messages=messages, _debug_render_only=True)
        assert shown["_debug_info"]["rendered_template"] == ours.prompt_text(messages)
        read = ollama.ask("chat", model=name, messages=messages, options={"num_predict": 1})
        assert read["prompt_eval_count"] == len(ours.prompt(messages))
    assert "seed" not in ollama.run("show", name, "--parameters")


def test_a_run_that_does_not_chat_continues_the_prompt(tfm, ollama, tmp_path):
    (tmp_path / "a.txt").write_text("The dog bites the man, and the man mows the grass. " * 200)
    sizes = ("--width", 32, "--layers", 1, "--heads", 2, "--context", 64, "--steps", 60)
    assert tfm("train", tmp_path / "a.txt", "-o", tmp_path / "run", *sizes).code == 0
    name = create(tfm, ollama, tmp_path / "run", tmp_path / "book", "--dtype", "f32")
    theirs = ollama.ask("generate", model=name, prompt="The dog", options={"num_predict": 12})
    assert [theirs["response"]] == greedy(tfm, tmp_path / "run", "The dog", "--max-tokens", 12)


def test_the_modelfile_names_the_system_message_and_the_stop_token(tfm, tmp_path):
    chatting_run(tmp_path / "run", with_default_system(SIMPLE, "You are Pip."))
    done = tfm("export", tmp_path / "run", "-o", tmp_path / "bot", "--format", "ollama")
    lines = (tmp_path / "bot" / "Modelfile").read_text(encoding="utf-8").splitlines()
    wanted = {
        "FROM ./model.gguf",
        'SYSTEM """You are Pip."""',
        'PARAMETER stop """<|endoftext|>"""',
    }
    assert wanted <= set(lines) and done.err == ""


def test_a_list_that_was_taught_to_an_instruct_model_exports_as_completion(tfm, tmp_path):
    listed = {"chat_template": SIMPLE, "training": {"data": {"format": "lines", "documents": 9}}}
    save_model(dataclasses.replace(tiny_model(width=32), **listed), tmp_path / "run")
    assert tfm("export", tmp_path / "run", "-o", tmp_path / "bot", "--format", "ollama").code == 0
    modelfile = (tmp_path / "bot" / "Modelfile").read_text(encoding="utf-8")
    assert 'TEMPLATE """<|endoftext|>{{ .Prompt }}"""' in modelfile
    assert tfm("export", tmp_path / "run", "-o", tmp_path / "model.gguf").code == 0
    for path in (tmp_path / "bot/model.gguf", tmp_path / "model.gguf"):
        assert b"chat_template" not in path.read_bytes()


def test_qwens_layout_needs_qwens_way_to_split_text(tfm, tmp_path):
    run = tiny_run(tmp_path / "run", qk_norm=True, gated=True, activation="silu")
    done = tfm("export", run, "-o", tmp_path / "bot", "--format", "ollama")
    assert done.code == 1 and "qk_norm" in done.err and not (tmp_path / "bot").exists()
    assert tfm("export", run, "-o", tmp_path / "model.gguf").code == 0


def test_a_template_that_cannot_be_restated_is_pointed_out(tfm, tmp_path):
    numbered = "{% for m in messages %}{{ loop.index }}:{{ m.content }}{% endfor %}"
    chatting_run(tmp_path / "run", numbered)
    done = tfm("export", tmp_path / "run", "-o", tmp_path / "bot", "--format", "ollama")
    assert done.code == 0 and "can differ" in done.err


def test_force_replaces_only_what_tfm_wrote(tfm, tmp_path):
    command = ("export", tiny_run(tmp_path / "run"), "-o", tmp_path / "bot", "--format", "ollama")
    assert [tfm(*command, *force).code for force in ([], [], ["--force"])] == [0, 1, 0]
    (tmp_path / "bot" / "Modelfile").write_text("FROM mine")
    assert "not even --force" in tfm(*command, "--force").err
    assert (tmp_path / "bot" / "Modelfile").read_text() == "FROM mine"


def test_a_translator_is_refused_and_leaves_nothing(tfm, tmp_path):
    run = tiny_run(tmp_path / "run", architecture="encoder-decoder")
    done = tfm("export", run, "-o", tmp_path / "bot", "--format", "ollama")
    assert done.code == 1 and not (tmp_path / "bot").exists()
