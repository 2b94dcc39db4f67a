"""A Transformer against an LSTM of equal size: loss in equal time, and recall at a distance."""

import math
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from tests.benchmarks.measuring import arguments, row, table, tfm_json
from tfm.model.config import ModelConfig
from tfm.model.shapes import count_parameters
from tfm.model.storage import layout
from tfm.model.storage.tokens import read_tokens
from tfm.model.storage.weights import build_network
from tfm.model.training.data.text import Text
from tfm.model.training.execution import torch_set_up
from tfm.model.training.initialise import initial_weights
from tfm.model.training.optimizer import make_optimizers, rate_share

SECRETS = 16


class Lstm(nn.Module):
    """One layer with tied embeddings, as wide as `parameters` allows."""

    def __init__(self, vocab_size, parameters):
        super().__init__()
        width = 8 * round((math.sqrt(vocab_size**2 + 32 * parameters) - vocab_size) / 16 / 8)
        self.tokens, self.norm = nn.Embedding(vocab_size, width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList([nn.LSTM(width, width, batch_first=True)])
        nn.init.normal_(self.tokens.weight, std=0.6 / math.sqrt(width))
        nn.init.constant_(self.blocks[0].bias_hh_l0[width : 2 * width], 1.0)  # begin by remembering

    def forward(self, ids):
        return self.norm(self.blocks[0](4 * self.tokens(ids))[0]) @ self.tokens.weight.T


def train(model, loss_at, seconds, muon, rate, dtype=torch.float32):
    """With tfm's own optimizers and schedule, so that only the architecture differs."""
    weights = dict(nn.ModuleDict({"model": model}).named_parameters())
    optimizers = make_optimizers(weights, muon, rate, min(rate, 0.01), 0.1, dtype)
    began, step = time.monotonic(), 0
    while (progress := (time.monotonic() - began) / seconds) < 1:
        step += 1
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = loss_at(step)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step(step, rate_share("linear", step, 10, progress))
        model.zero_grad()


def language(data, seconds):
    table("Model", "Parameters", "Seconds of training", "Bits per byte")
    files = [data / "shakespeare" / f"{split}.txt" for split in ("train", "valid")]
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch)
        tfm_json("train", files[0], "--valid", files[1], "-o", run, "--time", seconds)
        config, size = layout.read_config(run), len(files[1].read_bytes())
        figure = tfm_json("evaluate", run, files[1])[1]["bits_per_byte"]
        row(
            "tfm",
            f"{count_parameters(config.model):,}",
            f"{seconds}, start-up included",
            f"{figure:.3f}",
        )
        text, valid = (Text(read_tokens(run, s), config.model.context) for s in ("train", "valid"))
        dtype = (
            torch.bfloat16 if config.training["execution"]["precision"] == "bf16" else torch.float32
        )
        for name, rate in (("AdamW", 0.005), ("Muon", 0.03)):
            model = Lstm(config.model.vocab_size, count_parameters(config.model))

            def loss(batch, reduction="mean", model=model):
                logits = model(batch.ids).flatten(0, 1)
                return F.cross_entropy(logits, batch.targets.flatten(), reduction=reduction)

            train(
                model,
                lambda step: loss(text.batch(0, step, 2048, 32, 0)),
                seconds,
                name == "Muon",
                rate,
                dtype,
            )
            with torch.no_grad():
                nats = sum(loss(batch, "sum").item() for batch in valid.in_order(8192))
            parameters = sum(weight.numel() for weight in model.parameters())
            row(f"LSTM, {name}", f"{parameters:,}", seconds, f"{nats / math.log(2) / size:.3f}")


def recall(seconds):
    """The first token is one of 16 secrets. Other tokens follow, and the secret is asked for."""
    table("Distance", "Transformer", "LSTM")
    for distance in (8, 64, 256):
        config = ModelConfig(2 * SECRETS, distance + 1, 32, 1, 1, embedding_scale=4.0)
        models = (
            build_network(config, initial_weights(config, 0)),
            Lstm(2 * SECRETS, count_parameters(config)),
        )

        def guess(model, rows, distance=distance):
            ids = torch.randint(SECRETS, (rows, distance + 1))
            ids[:, 1:] += SECRETS
            return model(ids)[:, -1], ids[:, 0]

        shares = []
        for model in models:
            train(
                model,
                lambda step, model=model: F.cross_entropy(*guess(model, 32)),
                seconds,
                True,
                0.02,
            )
            with torch.no_grad():
                logits, secrets = guess(model, 1000)
            shares.append(f"{(logits.argmax(dim=1) == secrets).float().mean():.0%}")
        row(distance, *shares)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--seconds", type=int, default=30)
    asked = parser.parse_args()
    with torch_set_up(None, torch.device("cpu")):
        torch.manual_seed(0)
        language(asked.data, asked.seconds)
        recall(asked.seconds / 4)


if __name__ == "__main__":
    main()
