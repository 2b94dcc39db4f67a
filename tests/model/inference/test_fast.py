"""Every speed trick against the plain network."""

import pytest
import torch
from torch.nn import functional as F

from tests.support.generating import LAYOUTS
from tests.support.models import TEXT, tiny_model
from tests.support.pretrained import GPT2, SMOL, pretrained_model
from tfm.model.inference import int8, products
from tfm.model.inference.blocks import BlockMatrix
from tfm.model.inference.decoding import Decoding
from tfm.model.inference.fast import plain_path, quickened, solo
from tfm.model.inference.generate import generate
from tfm.model.inference.packing import pack
from tfm.model.inference.settings import Sampling
from tfm.model.inference.solo import SoloDecoding

IDS = torch.arange(5, 85).view(2, 40)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prepare", [lambda model: model, pack, int8.quantize])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_solo_steps_give_the_logits_of_whole_windows(layout, prepare):
    network = prepare(tiny_model(context=9, **LAYOUTS[layout])).network
    decoding = solo(Decoding(quickened(network), [[3, 4]]))
    assert isinstance(decoding, SoloDecoding)
    for token in range(20, 40):
        decoding.advance([0], [token])
        assert_close(decoding.logits(), network(torch.tensor([decoding.window]))[:, -1])


def test_the_solo_cache_grows():
    network = tiny_model(context=200, layers=1).network
    decoding = solo(Decoding(quickened(network), [[3]]))
    for token in range(150):
        decoding.advance([0], [token])
    assert_close(decoding.logits(), network(torch.tensor([[3, *range(150)]]))[:, -1])


def test_solo_stands_aside_when_asked_and_for_what_it_would_overlook():
    network = tiny_model().network
    with plain_path():
        assert type(solo(Decoding(quickened(network), [[3]]))) is Decoding
    network.decoder.blocks[0].feed_forward.up.register_forward_hook(lambda *_: None)
    assert type(solo(Decoding(quickened(network), [[3]]))) is Decoding


@pytest.mark.parametrize("way", [F.linear, products.by_blocks])
def test_wide_networks_are_right_whichever_product_wins(way, monkeypatch):
    monkeypatch.setattr(products, "fastest_product", lambda rows, weight: way)
    network = tiny_model(width=256, ff_width=301, layers=1).network
    decoding = solo(Decoding(quickened(network), [[3, 4, 5]]))
    decoding.advance([0], [6])
    assert_close(decoding.logits(), network(torch.tensor([[3, 4, 5, 6]]))[:, -1])


@pytest.mark.parametrize("rows", [1, 3, 16, 70])
def test_the_chosen_product_is_right(rows):
    x, weight = torch.randn(1, rows, 256), torch.randn(301, 256)
    assert_close(products.multiply(x, weight), x @ weight.T)


@pytest.mark.parametrize("broken", [lambda x, w: x.new_zeros(len(x), len(w)), lambda x, w: x.gone])
def test_a_wrong_or_missing_kernel_is_not_chosen(broken, monkeypatch):
    monkeypatch.setattr(products, "_choices", {})
    monkeypatch.setattr(products, "by_onednn", broken)
    assert products.fastest_product(64, [torch.randn(256, 256)]) is not broken


@pytest.mark.parametrize("rows", [1, 12, 40])
@pytest.mark.parametrize("outputs", [5, 192, 4999])
def test_blocks_multiply_like_the_matrix_that_they_hold(outputs, rows):
    weight, x = torch.randn(outputs, 20), torch.randn(rows, 20)
    columns = range(outputs * 2 // 3, outputs)
    small = int8.Int8Matrix(weight)
    for matrix, held in [(BlockMatrix(weight), weight), (small, small.rounded())]:
        assert_close(matrix.multiply(x, range(outputs)), x @ held.T)
        assert_close(matrix.multiply(x, columns), x @ held[columns.start :].T)
        assert_close(matrix.look_up(torch.tensor([[0, outputs - 1]]))[0], held[[0, -1]])


@pytest.mark.parametrize("architecture", ["decoder", "encoder"])
def test_packing_keeps_the_logits_and_the_given_model(architecture):
    model = tiny_model(context=40, architecture=architecture, prediction_layer=True)
    expected = model.network(IDS)
    assert_close(pack(model).network(IDS), expected)
    assert not torch.equal(int8.quantize(model).network(IDS), expected)
    assert torch.equal(model.network(IDS), expected)


def test_a_huge_weight_costs_its_neighbours_no_precision():
    weight = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    weight[7, 3], weight[9] = 1000, 0
    error = (int8.Int8Matrix(weight).rounded() - weight).abs()
    assert (error <= weight.abs().amax(dim=1, keepdim=True) / 254 + 1e-12).all()


def test_int8_gives_the_same_results_once_torch_has_removed_the_kernel(monkeypatch):
    def removed():
        raise AttributeError("no such operator")

    model, notices = tiny_model(context=40), []
    sampling = Sampling(max_tokens=10, seed=0)
    usual = int8.quantize(model)
    expected = usual.network(IDS), generate(usual, "The", sampling).ids
    monkeypatch.setattr(int8, "_kernel", removed)
    monkeypatch.setattr(int8, "kernel_works", int8.kernel_works.__wrapped__)
    fallback = int8.quantize(model, notices.append)
    assert_close(fallback.network(IDS), expected[0])
    assert generate(fallback, "The", sampling).ids == expected[1]
    assert "no quick 8-bit kernel" in notices[0]


@pytest.mark.pretrained
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_models_keep_their_tokens_when_packed_and_their_loss_in_int8(name):
    model, sampling = pretrained_model(name), Sampling(max_tokens=12, temperature=0)
    with plain_path():
        expected = generate(model, "The grass was tall.", sampling).ids
    assert generate(pack(model), "The grass was tall.", sampling).ids == expected

    ids = torch.tensor(model.tokenizer.encode(TEXT[: len(TEXT) // 4]))
    exact, rounded = (
        F.cross_entropy(candidate.network(ids[None, :-1])[0], ids[1:]).item()
        for candidate in (model, int8.quantize(model))
    )
    assert rounded == pytest.approx(exact, rel=0.01)
