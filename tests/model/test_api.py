import signal

import numpy as np
import pytest

from tests.support.training import write_pairs, write_text
from tfm.model import api

TINY = {"width": 16, "heads": 2, "layers": 1, "batch_tokens": 256}


def test_train_load_generate_attention(tfm, tmp_path):
    run, steps = tmp_path / "run", []
    api.train(write_text(tmp_path), run, steps=6, stop_after=3, **TINY)
    model = api.resume(run, on_event=lambda event: steps.append(event.step))
    assert (steps[0], steps[-1]) == (3, 6)

    text = api.generate(model, "The dog", max_tokens=8, seed=1).text
    assert tfm("generate", run, "The dog", "--max-tokens", 8, "--seed", 1).out.startswith(
        "The dog" + text
    )
    assert len(api.generate(api.load(run), "The", max_tokens=3, beam=2, n_best=2).alternatives) == 1

    record = api.attention(model, "The dog sees", heads=["0.1"])
    assert "".join(record.queries) == "The dog sees" and list(record.weights) == [(0, 1)]
    assert np.allclose(record.weights[0, 1].sum(axis=1), 1)


def test_pairs_translate_as_on_the_command_line(tfm, tmp_path):
    model = api.train([], tmp_path / "run", pairs=write_pairs(tmp_path), steps=10, **TINY)
    printed = tfm("generate", tmp_path / "run", "3 March 1999").out
    assert api.generate(model, "3 March 1999").text + "\n" == printed


def test_a_mistyped_setting_is_refused_with_the_nearest(tmp_path):
    with pytest.raises(api.UsageError, match="Did you mean 'steps'"):
        api.train(write_text(tmp_path), tmp_path / "run", step=5)


def test_an_error_in_the_callback_frees_the_folder_and_the_signals(tmp_path):
    def give_up(event):
        if event.step:
            raise ZeroDivisionError

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(ZeroDivisionError) as kept_alive:
        api.train(write_text(tmp_path), tmp_path / "run", steps=6, on_event=give_up, **TINY)
    assert kept_alive.traceback and signal.getsignal(signal.SIGINT) == handler
    assert api.resume(tmp_path / "run").config.width == 16
