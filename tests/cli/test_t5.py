"""A pretrained translator through `tfm generate` and `tfm evaluate`, refereed by transformers."""

import json

import pytest
import sacrebleu

from tests.support.pretrained import pretrained_folder, reference_model

pytestmark = pytest.mark.pretrained

T5, TASK = "google-t5/t5-small", "translate English to German:"
ENGLISH = ["The house is small.", "A man in a red hat is mowing the tall grass behind the school."]
GERMAN = ["Das Haus ist klein.", "Ein Mann mit rotem Hut mäht das hohe Gras hinter der Schule."]


def theirs(**how):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained_folder(T5))
    inputs = tokenizer([f"{TASK} {line}" for line in ENGLISH], return_tensors="pt", padding=True)
    ids = reference_model(T5).generate(**inputs, max_new_tokens=64, **how)
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("beam", [1, 4])
def test_t5_translates_as_in_transformers(tfm, beam):
    first, second = theirs(num_beams=beam, length_penalty=0.0 if beam > 1 else 1.0)
    flags = ("--prefix", TASK, "--beam", beam, "--length-penalty", 0)
    done = tfm("generate", T5, *flags, stdin="\n\n".join(ENGLISH))
    assert (done.out.splitlines(), done.err) == ([first, "", second], "")


def test_t5_is_scored_on_its_translations_and_asks_for_its_task(tfm, tmp_path):
    right = sacrebleu.corpus_bleu(theirs(), [GERMAN]).score
    for name, lines in (("en", ENGLISH), ("de", GERMAN)):
        (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    command = ("evaluate", T5, "--source", tmp_path / "en", "--target", tmp_path / "de", "--json")
    done = tfm(*command, "--beam", 1, "--prefix", TASK)
    assert json.loads(done.out)["bleu"] == pytest.approx(right) and right > 10 and not done.err
    assert "--prefix" in tfm(*command, "--beam", 1).err


def test_t5_fills_its_blanks_also_among_other_sentences(tfm):
    pretrained_folder(T5)
    blanks = "Put the bread in the <extra_id_0> and bake it for thirty <extra_id_1>."
    filled, translated = tfm(
        "generate", T5, stdin=f"{blanks}\n{TASK} {ENGLISH[0]}"
    ).out.splitlines()
    assert filled.startswith("<extra_id_0> oven<extra_id_1> minutes") and translated == GERMAN[0]
