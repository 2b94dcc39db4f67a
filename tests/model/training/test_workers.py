"""Workers against one thread, and the number of threads beside another program."""

import threading
from collections import namedtuple

import pytest
import torch

from tests.support.models import tiny_network
from tests.support.training import TINY_TEXT, same_files, weights, write_text
from tfm.model import threads
from tfm.model.data.batches import IGNORED, Batch
from tfm.model.evaluation.loss import summed_cross_entropy
from tfm.model.training.loss import Loss
from tfm.model.training.workers import WorkerParallel, Workers


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_workers_give_the_loss_and_gradients_of_one_thread(rows):
    def with_a_metric(network, batch):
        return summed_cross_entropy(network, batch, 0.1), {"ids": batch.ids.sum()}

    loss = Loss(tiny_network(), function=with_a_metric)
    ids, targets = torch.randint(50, (2, rows, 9))
    targets[1:2] = IGNORED  # a worker may be left with nothing to score
    batch, results = Batch.of(ids.numpy(), targets.numpy()), []
    for function in (loss, WorkerParallel(loss, Workers(3, 3))):
        value, sums = function(batch)
        results.append([value, sums, torch.autograd.grad(value / 7, list(loss.parameters()))])
    torch.testing.assert_close(*results)


def test_workers_run_side_by_side_and_keep_the_order():
    meeting = threading.Barrier(2, timeout=60)

    def work(number):
        if number < 2:
            meeting.wait()
        return number * number, torch.is_grad_enabled(), torch.get_num_threads()

    workers = Workers(2, 2)
    with torch.no_grad():
        assert workers.map(work, range(5)) == [(n * n, False, 1) for n in range(5)]
    workers.release()
    assert torch.get_num_threads() == 2


def test_a_run_on_workers_is_repeatable_across_a_pause_and_near_one_thread(tfm, tmp_path):
    def train(run, *flags):
        book = write_text(tmp_path)
        settings = (*TINY_TEXT, "--steps", 12, "--precision", "float32", "--optimizer", "adamw")
        assert tfm("train", book, "-o", tmp_path / run, *settings, *flags).code == 0
        return tmp_path / run

    whole = train("whole", "--threads", 2, "--dropout", 0.2)
    paused = train("paused", "--threads", 2, "--dropout", 0.2, "--stop-after", 5)
    assert tfm("train", "--resume", paused, "--threads", 2).code == 0
    assert same_files(whole, paused)
    one, two = (weights(train(f"on-{n}", "--threads", n, "--dropout", 0), "model") for n in (1, 2))
    torch.testing.assert_close(one, two, atol=1e-4, rtol=0)


def test_threads_give_way_to_another_program_and_come_back(monkeypatch):
    Times, now = namedtuple("Times", "user system"), {"clock": 0.0, "own": 0.0, "others": 0.0}
    monkeypatch.setattr(threads, "_own_cpus", lambda: [0, 1])
    monkeypatch.setattr(threads.time, "monotonic", lambda: now["clock"])
    monkeypatch.setattr(threads.time, "process_time", lambda: now["own"])
    # The third CPU is always busy, but this process may not use it.
    spent = lambda percpu: [Times(now["own"], 0), Times(0, now["others"]), Times(now["clock"], 0)]  # noqa: E731
    monkeypatch.setattr(threads.psutil, "cpu_times", spent)

    def after_a_second(own, others):
        now.update(clock=now["clock"] + 1, own=now["own"] + own, others=now["others"] + others)
        threads.adapt_threads()
        return torch.get_num_threads()

    with threads.sharing_cores():
        loads = [(1.9, 0.1), (1.4, 0.6), (1, 1), (1, 0), (0.5, 1.5)]
        assert [after_a_second(*load) for load in loads] == [2, 1, 1, 2, 1]
    assert after_a_second(1, 1) == 2
