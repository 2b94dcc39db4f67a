"""The network while it learns: one step of training, and all the state that steps depend on."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tfm.model.device import torch_dtype
from tfm.model.layers import Block
from tfm.model.training import lora, speed
from tfm.model.training.data.batches import Batch
from tfm.model.training.distributed import Team
from tfm.model.training.loss import Loss
from tfm.model.training.optimizer import Weights, make_optimizers, rate_share
from tfm.model.training.recipe import Execution, Recipe
from tfm.model.training.shards import local, own_rows, whole
from tfm.model.transformer import Transformer

AVERAGE_EVERY = 4  # steps; neighbouring ones hardly differ


class Learner:
    def __init__(self, network: Transformer, recipe: Recipe, how: Execution, team: Team) -> None:
        self.network, self.recipe, self.how, self.team = network, recipe, how, team
        if recipe.lora:
            self._seed(0, rank=0)
            lora.add_adapters(network, recipe.lora)
        dtype = torch_dtype(how.precision)
        special = recipe.lora or how.fsdp or how.compile or how.checkpoint_activations
        self.loss = Loss(network, dtype, kernels=not special).train()
        blocks: list[nn.Module] = [m for m in network.modules() if isinstance(m, Block)]
        speed.adapt_blocks(blocks, how)
        self._shared_loss: Any = (
            team.shard(self.loss, blocks) if how.fsdp else team.replicate(self.loss.to(team.device))
        )
        self.weights: Weights = {n: w for n, w in network.named_parameters() if w.requires_grad}
        self.optimizers = make_optimizers(
            self.weights,
            recipe.optimizer == "muon",
            recipe.lr,
            recipe.embedding_lr,
            recipe.weight_decay,
            torch.bfloat16 if how.precision == "bf16" else torch.float32,  # fp16 would overflow
        )
        self.average = {n: local(w).clone() for n, w in self.weights.items() if recipe.average}
        # Small fp16 gradients round to zero unless the loss is scaled up first.
        self._scale = torch.full((), 1024.0 if how.precision == "fp16" else 1.0, device=team.device)

    def step(self, batch: Batch, number: int, progress: float) -> Tensor:
        """Learn from the batch of step `number` (from 1). Returns this rank's share of the loss."""
        self._seed(number, self.team.rank)
        loss = self.backpropagate(batch)
        with torch.no_grad():
            self._clip([local(weight.grad) for weight in self.weights.values()])
            share = rate_share(self.recipe.schedule, number, self.recipe.warmup, progress)
            for optimizer in self.optimizers:
                optimizer.step(number, share)
            self._update_average(number)
        for weight in self.weights.values():
            weight.grad = None
        return loss

    def backpropagate(self, batch: Batch) -> Tensor:
        """Leave the gradient of the mean loss per target in each weight's `grad`."""
        passes = self._own_parts(batch)
        total = torch.zeros((), device=self.team.device)
        for part in passes:
            # Under DDP, gradients need to be shared only once, after the last pass.
            wait = part is not passes[-1] and hasattr(self._shared_loss, "no_sync")
            with self._shared_loss.no_sync() if wait else contextlib.nullcontext():
                # Divided by the whole batch's count, a target weighs the same in any part.
                loss = self._shared_loss(part, self.recipe.label_smoothing) / batch.count
                (loss * self._scale * self.team.size).backward()  # ranks average; we want the sum
            total += loss.detach()
        return total

    @torch.no_grad()
    def score(self, batches: Iterable[Batch]) -> float:
        """The summed loss of the weights that would be kept. It draws no random numbers."""
        total = torch.zeros((), device=self.team.device)
        self.loss.eval()
        with self._averaged():
            for batch in batches:
                for part in self._own_parts(batch):
                    # A pretrained model's logits can be too large for half precision to compare.
                    total += self.loss(part, exact=self.recipe.start_from is not None)
        self.loss.train()
        return self.team.sum(total).item()

    def snapshot(self) -> tuple[Weights, Weights]:
        """The weights to keep, and the further tensors that resuming needs, whole on the CPU."""
        everything = dict(self.network.named_parameters())
        state = {
            f"{kind}/{name}": whole(part, everything[name]).cpu()
            for kind, name, part in self._state()
        }
        means = {name: state[f"average/{name}"] for name in self.average}
        kept = lora.merged({name: state[f"trained/{name}"] for name in everything} | means)
        stored_already = {id(weight) for weight in kept.values()}
        state = {key: tensor for key, tensor in state.items() if id(tensor) not in stored_already}
        return kept, state | {"loss_scale": self._scale.cpu()}

    def restore(self, kept: Weights, state: Weights) -> None:
        """The inverse of `snapshot`, on any number of ranks."""
        everything = dict(self.network.named_parameters())
        state = {
            f"{kind}/{n}": w for kind in ("trained", "average") for n, w in kept.items()
        } | state
        for kind, name, part in self._state():
            stored = own_rows(state[f"{kind}/{name}"], everything[name])
            part.copy_(stored.view_as(part))
        if self.how.precision == "fp16":
            self._scale.copy_(state["loss_scale"])

    def _state(self) -> Iterator[tuple[str, str, Tensor]]:
        """This rank's part of everything that training changes, as (kind, weight's name, part)."""
        # The average comes first: `restore` reads it from memory that the network has adopted.
        yield from (("average", name, mean) for name, mean in self.average.items())
        yield from (("trained", n, local(w)) for n, w in self.network.named_parameters())
        for optimizer in self.optimizers:
            for kind, tensors in optimizer.state.items():
                yield from ((kind, name, tensor) for name, tensor in tensors.items())

    def _own_parts(self, batch: Batch) -> list[Batch]:
        passes = min(self.how.accumulate, -(-len(batch.ids) // self.team.size))
        parts = batch.split(passes * self.team.size)[self.team.rank :: self.team.size]
        return [part.to(self.team.device) for part in parts]

    def _clip(self, gradients: list[Tensor]) -> None:
        """Undo the loss's scaling and shorten a long gradient, without waiting for a GPU."""
        scaled = self.how.precision == "fp16"
        if not (self.recipe.clip or scaled):
            return
        squares = torch.stack(torch._foreach_norm(gradients)).square().sum()
        length = (self.team.sum(squares) if self.how.fsdp else squares).sqrt() / self._scale
        factor = ((self.recipe.clip or 1e30) / (length + 1e-6)).clamp(max=1) / self._scale
        if scaled:  # an overflow wastes this gradient and halves the scale, which then creeps up
            fits = length.isfinite()
            factor = torch.where(fits, factor, 0)
            self._scale *= torch.where(fits, 2 ** (1 / 1000), 0.5)
            for gradient in gradients:
                gradient.nan_to_num_(0, 0, 0)
        torch._foreach_mul_(gradients, factor)

    def _update_average(self, number: int) -> None:
        """A moving average whose memory grows with the run, so it needs no known end."""
        if not self.average:
            return
        memory = self.recipe.average * number
        if number % AVERAGE_EVERY == 0 or memory <= AVERAGE_EVERY:
            weights = [local(weight) for weight in self.weights.values()]
            torch._foreach_lerp_(
                list(self.average.values()), weights, min(1, AVERAGE_EVERY / memory)
            )

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        trained = {name: local(self.weights[name]).clone() for name in self.average}
        for name, mean in self.average.items():
            local(self.weights[name]).copy_(mean)
        yield
        for name, weight in trained.items():
            local(self.weights[name]).copy_(weight)

    def _seed(self, number: int, rank: int) -> None:
        """Dropout follows from the step's number, so a checkpoint needs no random state."""
        seed = hash((self.recipe.seed, number, rank)) % 2**63
        if self.team.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
