"""The API generates as the command does, and refuses a wrong argument by name."""

import dataclasses
import json

import numpy as np
import pytest

from tests.support.models import tiny_model, tiny_tokenizer
from tfm.model import api
from tfm.model.inference.chat import simple_template
from tfm.model.storage.run import save_model

CHOICES = [{}, {"temperature": 0}, {"temperature": 1}, {"top_k": 9}, {"beam": 3}, {"n_best": 2}]


@pytest.mark.parametrize("architecture", ["decoder", "encoder-decoder"])
@pytest.mark.parametrize("settings", CHOICES, ids=str)
def test_the_api_and_the_command_choose_alike(tfm, tmp_path, architecture, settings):
    model = tiny_model(architecture=architecture, tie_embeddings=False)
    save_model(model, tmp_path)
    settings = settings | {"seed": 1, "max_tokens": 12}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    printed = json.loads(tfm("generate", tmp_path, "The dog", "--json", *flags).out.split("\n")[0])
    found = api.generate(model, "The dog", **settings)
    assert (found.ids, found.score) == (printed["ids"], printed.get("score"))


def test_temperature_0_makes_a_translator_greedy():
    model = tiny_model(seed=1, architecture="encoder-decoder", tie_embeddings=False)
    cold, greedy, searched = (
        api.generate(model, "The dog", max_tokens=20, **how).ids
        for how in ({"temperature": 0}, {"top_k": 1}, {})
    )
    assert cold == greedy != searched


def test_an_encoder_fills_in_its_blanks():
    model = tiny_model(architecture="encoder")
    found = api.generate(model, "The [MASK].", top_k=2)
    assert found.blanks == api.fill_blanks(model, "The [MASK].", top=2).blanks


def test_a_prompt_may_be_ids_or_messages_and_numbers_may_be_numpy():
    model = dataclasses.replace(tiny_model(), chat_template=simple_template(tiny_tokenizer()))
    how = {"max_tokens": np.int64(5), "temperature": np.float32(0), "stop": ("zz",)}
    ids = model.tokenizer.encode("User:\nHi\nAssistant:\n")
    expected = api.generate(model, ids, **how).ids
    assert len(expected) == 5
    for prompt in ("Hi", [{"role": "user", "content": "Hi"}]):
        assert api.generate(model, prompt, chat=True, **how).ids == expected


def test_messages_have_known_roles_and_their_own_system_message_wins():
    model = tiny_model(context=128)
    model = dataclasses.replace(model, chat_template=simple_template(tiny_tokenizer()))
    how = {"chat": True, "max_tokens": 8, "seed": 0}  # the draws depend on the prompt's ids
    talk = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = api.generate(model, "Hi", system="Be brief.", **how).ids
    assert api.generate(model, talk, system="Be long.", **how).ids == expected
    with pytest.raises(api.UsageError, match="role 'human' is unknown"):
        api.generate(model, [{"role": "human", "content": "Hi"}], **how)
    with pytest.raises(api.UsageError, match="Give it to load"):
        api.generate(model, "Hi", quantize="int8")


def test_many_prompts_and_many_samples():
    model, how = tiny_model(), {"max_tokens": 6, "seed": 2, "samples": 2}
    found = api.generate_many(model, ["A", "The"], **how)
    one = api.generate(model, "The", **how)
    assert [text.ids for text in found[2:]] == [one.ids, one.alternatives[0].ids]


@pytest.mark.parametrize(
    ("architecture", "prompt", "settings", "words"),
    [
        ("decoder", "x", {"max_tokens": "5"}, "max_tokens must be a whole number, not '5'"),
        ("decoder", "x", {"max_tokens": 2.5}, "a whole number"),
        ("decoder", "x", {"seed": True}, "a whole number"),
        ("decoder", "x", {"top_p": None}, "a number"),
        ("decoder", "x", {"stop": [1]}, "a list of texts"),
        ("decoder", "x", {"beam": "4"}, "a whole number"),
        ("decoder", "x", {"beam": 2, "temperature": 1}, "nothing to chance"),
        ("decoder", "x", {"max_token": 5}, "Did you mean 'max_tokens'"),
        ("decoder", ["a", "b"], {}, "call generate_many"),
        ("decoder", [10**6], {}, "ids below"),
        ("decoder", None, {}, "A prompt is a text"),
        ("decoder", [{"role": "user", "content": "Hi"}], {}, "chat=True"),
        ("encoder-decoder", ["a", "b"], {}, "call generate_many"),
        ("encoder", ["[MASK]"], {}, "takes a text"),
    ],
)
def test_a_wrong_argument_is_a_usage_error(architecture, prompt, settings, words):
    with pytest.raises(api.UsageError, match=words):
        api.generate(tiny_model(architecture=architecture), prompt, **settings)


@pytest.mark.parametrize(
    "call",
    [
        api.generate,
        api.fill_blanks,
        api.attention,
        api.explain_attention,
        api.explain_prediction,
        api.run_with_hooks,
    ],
)
def test_a_name_in_place_of_a_model_is_a_usage_error(call):
    with pytest.raises(api.UsageError, match="load"):
        call("book", "The [MASK]")
