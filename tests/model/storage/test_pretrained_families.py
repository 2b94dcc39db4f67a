"""T5, Pythia and the other published encoders, against transformers."""

import shutil

import pytest
import torch

from tests.support.pretrained import load_reference, loading_peak, pretrained_folder
from tfm.model.cache import KVCache
from tfm.model.storage.loading import load_model
from tfm.model.storage.locate import load_tokenizer

pytestmark = pytest.mark.pretrained
transformers = pytest.importorskip("transformers")

T5, FLAN, PYTHIA = "google-t5/t5-small", "google/flan-t5-small", "EleutherAI/pythia-70m"
ROBERTA, DISTILBERT = "FacebookAI/roberta-base", "distilbert/distilbert-base-uncased"
MODELS = [
    *(T5, FLAN, PYTHIA, ROBERTA, DISTILBERT),
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dslim/bert-base-NER",
]
PROMPT = (
    "translate English to German: The grass was tall and it needed cutting, but the mower was old "
    "and it would not start. So the man went to the town, where his sister had a small shop, and "
    "asked her for a new one. She had none, but she lent him two goats for the rest of the summer."
)
TEXTS = [
    PROMPT,
    "  In 1999,   12345 mowers cost $3.50 each; they DON'T now.\r\n\n\tif (x):  return ",
    "Naïve café, ﬁne Привет, 草地, 🙂",
]


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    """As a fixture of the module, so that one model at a time is in memory."""
    return request.param


@pytest.fixture(scope="module")
def both(name):
    folder = pretrained_folder(name)
    return load_model(name, "cpu"), load_reference(folder)


def framed(tokenizer, text):
    return tokenizer.frame(tokenizer.encode(text))


def test_ids(name):
    theirs = transformers.AutoTokenizer.from_pretrained(pretrained_folder(name))
    ours = load_tokenizer(name)
    for text in TEXTS:
        assert framed(ours, text) == theirs(text)["input_ids"]
    assert ours.specials.mask == theirs.mask_token_id


@torch.no_grad()
def test_logits_and_attention_weights(both):
    model, reference = both
    config, network, recorded = model.config, model.network, []
    ids = torch.tensor([framed(model.tokenizer, " ".join(TEXTS * 2))])

    def watching(stack, *kinds):
        names = (f"{stack}.{n}.{kind}.weights" for n in range(config.layers) for kind in kinds)
        return dict.fromkeys(names, recorded.append)

    if config.architecture == "encoder-decoder":
        target = torch.tensor([[model.tokenizer.specials.bos, *ids[0, 5:150].tolist()]])
        memory = network.encode(ids, hooks=watching("encoder", "attention"))
        hooks = watching("decoder", "attention", "cross_attention")
        logits = network(target, memory=memory, hooks=hooks)
        out = reference(ids, decoder_input_ids=target, output_attentions=True)
        layers = zip(out.decoder_attentions, out.cross_attentions, strict=True)
        weights = [*out.encoder_attentions, *(kind for layer in layers for kind in layer)]
    else:
        logits = network(ids, hooks=watching(config.architecture, "attention"))
        out = reference(ids, output_attentions=True)
        weights = list(out.attentions)
    apart = [(a - b).abs().max() for a, b in zip(recorded, weights, strict=True)]
    print(f"{model.name}: logits {(logits - out[0]).abs().max():.1e}, attention {max(apart):.1e}")
    if model.name == PYTHIA:
        # Its last three layers magnify rounding: there, transformers' own weights in float32 are
        # about 0.01 from those in float64. Its logits are above 1,000.
        assert max(apart[:3]) < 1e-4 and max(apart) < 0.05
        assert (logits - out[0]).abs().max() < 2e-4 * out[0].abs().max()
    else:
        assert max(apart) < 1e-4
        torch.testing.assert_close(logits, out[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [T5, FLAN, PYTHIA], indirect=True)
@torch.no_grad()
def test_64_greedy_tokens(both):
    model, reference = both
    network, cache, made = model.network, KVCache(model.config.layers), []
    ids = torch.tensor([framed(model.tokenizer, PROMPT)])
    new, memory = ids, None
    if model.config.architecture == "encoder-decoder":
        new, memory = torch.tensor([[model.tokenizer.specials.bos]]), network.encode(ids)
    for _ in range(64):
        new = network(new, memory=memory, cache=cache)[:, -1:].argmax(dim=-1)
        made.append(int(new))
    expected = reference.generate(ids, max_new_tokens=64, do_sample=False, eos_token_id=None)
    assert made == expected[0, -64:].tolist()


def test_loading_peaks_below_one_and_a_half_times_the_float32_weights(name):
    assert 0.9 < loading_peak(name) < 1.5


@pytest.mark.parametrize("published", [ROBERTA, DISTILBERT, "openai-community/gpt2"])
def test_a_tokenizer_built_from_the_bare_vocabulary_equals_the_published_one(published, tmp_path):
    folder, expected = pretrained_folder(published), load_tokenizer(published)
    expected.backend.model.save(str(tmp_path))
    shutil.copy(folder / "config.json", tmp_path)
    built = load_tokenizer(tmp_path)
    for text in [*TEXTS, "A <mask> or [MASK] here <|endoftext|>"]:
        assert framed(built, text) == framed(expected, text)
        assert built.encode(text, allow_special=True) == expected.encode(text, allow_special=True)
        assert built.decode(built.encode(text)) == expected.decode(expected.encode(text))
    assert built.specials == expected.specials
