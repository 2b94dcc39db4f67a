"""The two ends of the network: from token ids to vectors, and from vectors to logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tfm.model.config import ModelConfig
from tfm.model.dropout import Dropout
from tfm.model.hooks import NO_HOOKS, HookPoints
from tfm.model.layers import ACTIVATIONS
from tfm.model.norms import make_norm
from tfm.model.positions import sinusoidal
from tfm.tokenizer.common.replaceable import replaceable


@replaceable
def embed(ids: Tensor, table: Tensor) -> Tensor:
    """Each id's row of the table: (…) → (…, width)."""
    return F.embedding(ids, table)  # the same as table[ids], with a faster gradient


@replaceable
def unembed(x: Tensor, table: Tensor) -> Tensor:
    """A token's logit is the dot product of the hidden state with that token's row of the table."""
    return x @ table.T


class EmbeddingTable(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        return embed(ids, self.weight)


class Embedding(nn.Module):
    """A token's vector plus its position's. RoPE and T5 tell the positions later, in attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = EmbeddingTable(config.vocab_size, config.width)
        if config.positions == "learned":
            self.positions = EmbeddingTable(config.context, config.width)
        if config.segments:
            self.segments = EmbeddingTable(config.segments, config.width)
        self.norm = make_norm(config) if config.embedding_norm else nn.Identity()
        self.dropout = Dropout(config.dropout)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        segments: Tensor | None = None,
        hook: HookPoints = NO_HOOKS,
    ) -> Tensor:
        """Ids (batch, tokens) → the start of the residual stream (batch, tokens, width)."""
        x = hook("tokens", self.tokens(ids) * self.config.embedding_scale)
        if self.config.positions == "learned":
            x = x + hook("positions", self.positions(positions))
        elif self.config.positions == "sinusoidal":
            x = x + hook("positions", sinusoidal(positions, self.config.width).to(x.dtype))
        if self.config.segments:  # BERT marks each token as part of the first or the second text
            x = x + (self.segments.weight[0] if segments is None else self.segments(segments))
        return hook("output", self.dropout(self.norm(x)))


class LMHead(nn.Module):
    """The unembedding, or language-model head. It is unrelated to attention heads."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        if config.prediction_layer:
            self.transform = nn.Linear(config.width, config.width)
            self.norm = make_norm(config)
            self.bias = nn.Parameter(self.transform.bias.new_zeros(config.vocab_size))
        if not config.tie_embeddings:
            self.tokens = nn.Linear(config.width, config.vocab_size, bias=False)

    def forward(self, x: Tensor, embedding: Embedding) -> Tensor:
        """(…, width) → (…, vocab_size)"""
        table = embedding.tokens if self.config.tie_embeddings else self.tokens
        x = x * self.config.output_scale
        if not self.config.prediction_layer:
            return self.unembed(x, table)
        x = self.norm(_activate(self.transform(x), self.config))
        return self.unembed(x, table) + self.bias

    def unembed(self, x: Tensor, table: nn.Embedding | nn.Linear) -> Tensor:
        return unembed(x, table.weight)


class Classifier(nn.Module):
    """The head of a fine-tuned model, which scores labels in place of tokens."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        if config.prediction_layer:  # BERT calls this layer the pooler
            self.transform = nn.Linear(config.width, config.width)
        bias = config.architecture == "encoder"  # published classifiers on decoders have none
        self.labels = nn.Linear(config.width, len(config.labels), bias=bias)

    def pool(self, hidden: Tensor, attention_mask: Tensor | None) -> Tensor:
        """(batch, tokens, width) → (batch, width): one vector that stands for the whole text."""
        real = torch.ones_like(hidden[..., 0]) if attention_mask is None else attention_mask
        real = real.to(hidden.dtype)  # 1 at a token, 0 at padding
        if self.config.pooling == "mean":
            return (hidden * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)
        rows = torch.arange(len(hidden), device=hidden.device)
        if self.config.pooling == "last":  # in a decoder, only the last token has seen all others
            return hidden[rows, -1 - real.flip(1).argmax(dim=1)]
        return hidden[rows, real.argmax(dim=1)]  # BERT's [CLS]

    def forward(self, x: Tensor) -> Tensor:
        """(…, width) → (…, labels)"""
        if self.config.prediction_layer:
            x = _activate(self.transform(x), self.config)
        return self.labels(x)


def label_scores(logits: Tensor, config: ModelConfig) -> Tensor:
    """The probability of each label or, for a regression, the predicted numbers themselves."""
    if config.label_kind == "regression":
        return logits
    exclusive = config.label_kind == "single-label" and len(config.labels) > 1
    return logits.softmax(dim=-1) if exclusive else logits.sigmoid()


def _activate(x: Tensor, config: ModelConfig) -> Tensor:
    name = config.activation if config.head_activation == "same" else config.head_activation
    return torch.tanh(x) if name == "tanh" else ACTIVATIONS[name](x)
