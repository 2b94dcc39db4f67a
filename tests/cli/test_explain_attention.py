"""`tfm explain-attention`, through the command line."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.explaining import (
    ARCHITECTURES,
    SENTENCE,
    VIEWS,
    explain,
    explain_json,
    make_runs,
    prose,
    widest,
)
from tests.support.models import TEXT, tiny_model, tiny_run
from tfm.model.api import attention
from tfm.model.inspection.settings import MAX_CHARACTERS


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return make_runs(tmp_path_factory.mktemp("runs"), context=40)


@pytest.fixture
def run(runs):
    return runs["decoder"]


def test_json_holds_raw_weights_whatever_the_measure(tfm, run):
    expected = attention(tiny_model(), SENTENCE)
    data = explain_json(tfm, run, SENTENCE, "--head", "1.2", "--measure", "norm", "--words")
    assert data["queries"] == data["keys"] == expected.queries
    assert list(data["heads"]) == ["1.2"]
    np.testing.assert_allclose(data["heads"]["1.2"], expected.weights[1, 2], atol=1e-6)
    assert not np.allclose(data["derived"]["heads"]["1.2"], data["heads"]["1.2"], atol=1e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("view", VIEWS)
def test_every_view_has_the_common_json_keys(tfm, runs, architecture, view):
    data = explain_json(tfm, runs[architecture], SENTENCE, "--view", view)
    assert (data["version"], data["view"], len(data["heads"])) == (1, view, 8)
    assert np.shape(data["heads"]["1.3"]) == (len(data["queries"]), len(data["keys"]))


@pytest.mark.parametrize(
    ("architecture", "flags", "view"),
    [
        ("decoder", [], "overview"),
        ("decoder", ["--head", "0.1"], "map"),
        ("decoder", ["--measure", "rollout"], "map"),
        ("decoder", ["--head", "0.1", "--token", "dog"], "text"),
        ("decoder", ["--to", "dog"], "text"),
        ("decoder", ["--simple"], "steps"),
        ("encoder", [], "text"),
        ("encoder-decoder", [], "map"),
        ("encoder-decoder", ["--kind", "encoder"], "overview"),
    ],
)
def test_flags_and_model_imply_the_view(tfm, runs, architecture, flags, view):
    assert explain_json(tfm, runs[architecture], "The dog [MASK]", *flags)["view"] == view


def test_the_map_prints_the_recorded_weights(tfm, run):
    weights = explain_json(tfm, run, "The dog bites", "--head", "1.0")["heads"]["1.0"]
    lines = explain(tfm, run, "The dog bites", "--head", "1.0").splitlines()
    row = next(line for line in lines if line.startswith("bites "))
    assert sorted(row.split()[1:]) == sorted(f"{100 * x:.0f}" for x in weights[2])


def test_a_map_without_heads_is_a_grid_of_them_all(tfm, run):
    shown = explain(tfm, run, SENTENCE, "--view", "map").split()
    assert {f"{layer}.{head}" for layer in range(2) for head in range(4)} <= set(shown)


def test_a_repeated_word_shows_each_occurrence_and_one_can_be_picked(tfm, run):
    both, second = (explain(tfm, run, SENTENCE, "--token", name) for name in ("it", "it#2"))
    assert "it#1 looks at" in both and "it#2 looks at" in both
    assert "it#1 looks at" not in second and "it#2 looks at" in second


def test_reverse_shows_a_column_of_the_map(tfm, run):
    weights = explain_json(tfm, run, "The dog bites", "--head", "0.0")["heads"]["0.0"]
    shown = prose(explain(tfm, run, "The dog bites", "--head", "0.0", "--to", "dog"))
    assert "dog is looked at by" in shown
    assert f"bites {weights[2][1]:.2f}" in shown


def test_ranking_says_how_many_heads_were_searched_and_what_the_mask_forbids(tfm, run):
    shown = prose(explain(tfm, run, SENTENCE, "--token", "it", "--to", "cutting", columns=40))
    assert "8 heads were searched" in shown
    assert "it#1 → cutting No head can make this link" in shown


def test_a_blank_is_what_an_encoder_explains(tfm, runs):
    assert "[MASK] looks at" in explain(tfm, runs["encoder"], "The [MASK] bites the man")


def test_a_translator_draws_the_head_that_aligns_best(tfm, runs):
    arguments = runs["encoder-decoder"], "The dog bites", "--target", "The man"
    scores = explain_json(tfm, *arguments, "--view", "heads")["scores"]["alignment"]
    assert f"Head {max(scores, key=scores.get)} aligns best of 8" in explain(tfm, *arguments)


def test_the_lesson_has_every_step_and_is_checked(tfm, run):
    shown = explain(tfm, run, "The dog bites", "--view", "steps")
    titles = "Tokens", "Embeddings", "Q, K and V", "Q·Kᵀ", "Scale", "Mask", "Softmax", "Weighted"
    assert all(f"{number}. {title}" in shown for number, title in enumerate(titles, 1))
    assert "9. Join" in shown and "−∞" in shown and "✓" in shown
    assert "Q = K = V" in explain(tfm, run, "The dog bites", "--simple")


def test_a_model_without_induction_heads_says_none(tfm, run):
    assert "Induction heads: none" in explain(tfm, run, "--view", "heads")


def test_two_copies_of_a_word_are_equal_at_the_input_only(tfm, run):
    data = explain_json(tfm, run, SENTENCE, "--view", "embeddings", "--layer", "1")["embeddings"]
    first, second = (i for i, word in enumerate(data["words"]) if word == " it")
    assert data["word"] == first
    assert data["cosine"]["input"][first][second] == pytest.approx(1, abs=1e-5)
    assert data["cosine"]["output"][first][second] < 0.999


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_ablation_changes_the_loss_and_is_shown_beside_random_heads(tfm, runs, architecture):
    arguments = runs[architecture], SENTENCE, "--ablate", "0.1,1.2"
    result = explain_json(tfm, *arguments)["ablation"]
    assert result["ablated"]["heads"] == ["0.1", "1.2"]
    assert result["ablated"]["loss"] != result["intact"]["loss"]
    assert f"random {result['controls'][0]['loss']:.2f}" in prose(explain(tfm, *arguments))


def test_generated_tokens_are_included(tfm, run):
    data = explain_json(tfm, run, "The dog", "--generate", "3")
    assert (data["generated"], len(data["queries"])) == (3, 5)


def test_two_models_or_two_texts_are_compared_on_the_head_that_differs_most(tfm, run, tmp_path):
    other = tiny_run(tmp_path / "other", seed=1)
    data = explain_json(tfm, run, SENTENCE, "--compare-model", other)
    assert data["compared"]["heads"] == explain_json(tfm, other, SENTENCE)["heads"]
    assert data["shown"] == [max(data["differences"], key=data["differences"].get)]
    same = explain_json(tfm, run, SENTENCE, "--compare", SENTENCE)
    assert set(same["differences"].values()) == {0}
    assert "No head differs" in explain(tfm, run, SENTENCE, "--compare", SENTENCE)
    assert explain(tfm, run, "The dog", "--compare", "The man bites").count("Head ") == 2


def test_a_runs_best_and_last_checkpoints_are_compared(tfm, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 20)
    run = tmp_path / "run"
    assert tfm("train", tmp_path / "text.txt", "-o", run, "--steps", "3").code == 0
    shown = explain(tfm, run, "The dog bites", "--compare-model", f"{run}@last", columns=300)
    assert f"{run}@last" in shown and shown.count("Head ") == 2


def test_the_text_can_come_from_a_file_or_stdin(tfm, run, tmp_path):
    (tmp_path / "text").write_text("The dog\n", encoding="utf-16")
    assert explain_json(tfm, run, "--input", tmp_path / "text")["keys"] == ["The", " dog"]
    assert explain_json(tfm, run, "-", stdin="The dog\n")["keys"] == ["The", " dog"]


@pytest.mark.posix
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("text", [SENTENCE, '-it\'s $HOME `x` "the" dog!\x1b\nand the dog\\'])
def test_the_next_command_can_be_pasted_into_a_shell(tfm, run, text):
    shown = explain(tfm, run, "--", text, columns=40)
    script = "tfm() { printf '%s\\0' \"$@\"; }\n" + shown[shown.index("\ntfm ") :]
    arguments = subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]
    assert text in arguments and widest(shown) <= 40
    assert tfm(*arguments).code == 0


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ([""], "Give a sentence"),
        (["x" * (MAX_CHARACTERS + 1)], "50,000 characters"),
        (["The", "--head", "five"], "LAYER.HEAD"),
        (["The", "--head", "2.0"], "a layer from 0 to 1 and a head from 0 to 3"),
        (["The", "--ablate", "0.4"], "a head from 0 to 3"),
        (["The", "--layer", "2"], "from 0 to 1"),
        (["The dog", "--token", "dig"], "Did you mean 'dog'"),
        (["The", "--kind", "cross"], "--kind decoder"),
        (["The", "--target", "x"], "Leave out --target"),
        (["The", "--generate", "40"], "Lower --generate"),
        (["The", "--view", "heads", "--token", "The"], "--view text"),
        (["The", "--window", "5:2"], "FROM:TO"),
        (["The", "--head", "0.0", "--window", "5:9"], "from 0 to 0"),
        (["The", "-o", "map.gif"], ".png"),
        (["The", "-i"], "needs a terminal"),
        (["The", "--input", "file"], "Give one of them"),
    ],
)
def test_wrong_usage_gets_one_message_with_the_remedy(tfm, run, arguments, remedy):
    result = tfm("explain-attention", run, *arguments)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert remedy in result.err


def test_a_huge_text_is_refused_before_torch_is_imported(run, tmp_path):
    (tmp_path / "book").write_text("word " * 2_000_000)
    program = (
        "import atexit, sys; from tfm.cli.app import main\n"
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    arguments = ["explain-attention", run, "--input", tmp_path / "book"]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "False\n")


@pytest.mark.parametrize(
    ("architecture", "flags", "remedy"),
    [
        ("encoder-decoder", ["--target", "grass", "--token", "dog"], "Give it to --to."),
        ("encoder-decoder", ["--target", "grass", "--to", "grass"], "Give it to --token."),
        ("decoder", ["--compare", "A man", "--token", "dog"], "In the second of the two"),
        ("decoder", ["--ablate", "0.1", "--measure", "norm"], "--measure does nothing"),
    ],
)
def test_a_flag_in_the_wrong_place_is_told_where_it_belongs(tfm, runs, architecture, flags, remedy):
    result = tfm("explain-attention", runs[architecture], "The dog", *flags)
    assert result.code == 2
    assert remedy in prose(result.err)
