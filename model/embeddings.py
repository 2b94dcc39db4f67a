"""The two ends of the network: from token ids to vectors, and from vectors to token scores."""

from torch import Tensor, nn

from tfm.model.config import ModelConfig
from tfm.model.dropout import Dropout
from tfm.model.hooks import NO_HOOKS, HookPoints
from tfm.model.layers import ACTIVATIONS
from tfm.model.norms import make_norm
from tfm.model.positions import sinusoidal


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        if config.positions == "learned":
            self.positions = nn.Embedding(config.context, config.width)
        if config.segments:
            self.segments = nn.Embedding(config.segments, config.width)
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


class Head(nn.Module):
    """The unembedding: a token's logit is the dot product of the hidden state with its vector."""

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
        if not self.config.prediction_layer:
            return self.unembed(x, table)
        x = self.norm(ACTIVATIONS[self.config.activation](self.transform(x)))
        return self.unembed(x, table) + self.bias

    def unembed(self, x: Tensor, table: nn.Embedding | nn.Linear) -> Tensor:
        return x @ table.weight.T
