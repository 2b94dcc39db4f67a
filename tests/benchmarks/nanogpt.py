"""nanoGPT's published CPU recipe, rebuilt from stock torch.nn parts. Prints its bits per byte.

python -m tests.benchmarks.nanogpt TRAIN VALID
"""

import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, LAYERS, CONTEXT, BATCH, STEPS, WARMUP = 128, 4, 4, 64, 12, 2000, 100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        sizes = ((WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH))
        self.qkv, self.out, self.up, self.down = (nn.Linear(*size, bias=False) for size in sizes)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).unbind(2)
        mixed = F.scaled_dot_product_attention(*(h.transpose(1, 2) for h in heads), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class CharacterModel(nn.Module):
    def __init__(self, symbols):
        super().__init__()
        self.tokens, self.places = nn.Embedding(symbols, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.stack = nn.Sequential(
            *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False)
        )
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                closes = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * LAYERS if closes else 1))

    def forward(self, windows):
        x = self.stack(self.tokens(windows[:, :-1]) + self.places.weight)
        return F.cross_entropy((x @ self.tokens.weight.T).flatten(0, 1), windows[:, 1:].flatten())


def draw(ids):
    return ids[torch.randint(len(ids) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]


def rate(step):
    if step < WARMUP:
        return 1e-3 * (step + 1) / (WARMUP + 1)
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def main():
    torch.manual_seed(0)
    texts = [Path(name).read_text(encoding="utf-8") for name in sys.argv[1:3]]
    symbols = {char: id for id, char in enumerate(sorted(set("".join(texts))))}
    train, valid = (torch.tensor([symbols[char] for char in text]) for text in texts)
    model = CharacterModel(len(symbols))
    groups = [
        {"params": [w for w in model.parameters() if w.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(STEPS + 1):
        if step % 250 == 0:
            with torch.no_grad():
                _, loss = (
                    sum(model(draw(ids)).item() for _ in range(20)) / 20 for ids in (train, valid)
                )
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        model(draw(train)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(loss / math.log(2) * len(texts[1]) / len(texts[1].encode()))


if __name__ == "__main__":
    main()
