"""The training step: batch, forward, loss, backward, clip, optimizer step.

It is the same for every kind of data, and for one device or many. loop.py repeats it, and
validates and saves in between.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from tfm.model.device import torch_dtype
from tfm.model.layers import Block
from tfm.model.training import lora
from tfm.model.training.data.batches import Batch, Dataset
from tfm.model.training.distributed import ProcessGroup, gather, local, own_rows
from tfm.model.training.execution import repays_compiled_kernels, wrap_blocks
from tfm.model.training.loss import Loss
from tfm.model.training.optimizer import (
    LossScaler,
    WeightAverage,
    Weights,
    make_optimizers,
    rate_share,
)
from tfm.model.training.recipe import Execution, Recipe
from tfm.model.training.workers import WorkerParallel, Workers, count_workers
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import Notify, ignore


class Trainer:
    """A network with everything that its training changes: optimizers, average and loss scale."""

    def __init__(
        self,
        network: Transformer,
        recipe: Recipe,
        execution: Execution,
        group: ProcessGroup,
        notify: Notify = ignore,
    ) -> None:
        self.network, self.recipe, self.execution, self.group = network, recipe, execution, group
        if recipe.lora:
            self._seed(step=0, rank=0)
            lora.add_adapters(network, recipe.lora)
        dtype = torch_dtype(execution.precision)
        kernels = execution.kernels
        compiled = repays_compiled_kernels(network.config, recipe)
        self.loss = Loss(
            network, dtype, device=group.device, kernels=kernels, compiled=compiled, notify=notify
        )
        self.loss.train()
        blocks: list[nn.Module] = [m for m in network.modules() if isinstance(m, Block)]
        wrap_blocks(blocks, execution)
        self.workers = Workers(count_workers(network.config, execution), execution.threads)
        self.parallel_loss: nn.Module
        if self.workers.count > 1:
            self.parallel_loss = WorkerParallel(self.loss, self.workers)
        elif execution.fsdp:
            self.parallel_loss = group.shard(self.loss, blocks)
        else:
            self.parallel_loss = group.replicate(self.loss)
        self.weights: Weights = {n: w for n, w in network.named_parameters() if w.requires_grad}
        self.optimizers = make_optimizers(
            self.weights,
            recipe.optimizer == "muon",
            recipe.lr,
            recipe.embedding_lr,
            recipe.weight_decay,
            torch.bfloat16 if dtype == torch.bfloat16 else torch.float32,  # fp16 would overflow
        )
        # Grouping rows by length, and computing their shared prefix once, spares a CPU much work.
        # But it uses a KV cache, which activation checkpointing would extend twice; gives ranks
        # unequal numbers of passes, which FSDP forbids; and makes shapes new to torch.compile.
        wrapped = execution.checkpoint_activations or execution.fsdp or execution.compile
        self._regroups = recipe.padded and kernels and group.device.type == "cpu" and not wrapped
        self.average = WeightAverage(self.weights, recipe.average)
        self.scaler = LossScaler(enabled=dtype == torch.float16)

    def step(self, data: Dataset, step: int, progress: float) -> tuple[Tensor, Batch]:
        """Train on one batch. Returns this rank's share of the loss, and the batch.

        `step` counts from 1, and `progress` runs from 0 to 1 over the budget. A rank is one process
        of a run on many devices; on one device there is only rank 0.
        """
        recipe = self.recipe
        self._seed(step, self.group.rank)

        # 1. Batch. It follows from the seed and the step, so resuming needs no saved position.
        # `window` is the sequence length, and `splits` the share of tokens shown as two halves.
        window, splits = recipe.window_at(step, progress), recipe.splits_at(progress)
        batch = data.batch(recipe.seed, step - 1, recipe.batch_tokens, window, splits)

        self.network.zero_grad()
        mean_loss = torch.zeros((), device=self.group.device)
        # There is one micro-batch, unless gradients are accumulated to save memory.
        for micro_batch in self.group.syncing_last(self.parallel_loss, self._micro_batches(batch)):
            # 2. Forward and 3. loss (loss.py). Dividing by the whole batch's count gives each
            # target the same weight, whichever micro-batch it is in.
            loss = self.parallel_loss(micro_batch, recipe.label_smoothing) / batch.count
            # 4. Backward. Ranks average their gradients, and we want the sum.
            (loss * self.scaler.scale * self.group.size).backward()
            mean_loss += loss.detach()

        with torch.no_grad():
            # 5. Clip: shorten a gradient that is too long, so that one odd batch does no harm.
            if not self._clip_gradients():  # they overflowed in fp16, so the step is skipped
                return mean_loss, batch

            # 6. Step: move the weights against their gradients (optimizer.py). `share` is the
            # learning-rate schedule's multiplier at this step.
            share = rate_share(recipe.schedule, step, recipe.warmup, progress)
            self.workers.map(lambda optimizer: optimizer.step(step, share), self.optimizers)
            self.average.update(step)
        return mean_loss, batch

    @torch.no_grad()
    def score(self, batches: Iterable[Batch]) -> float:
        """The summed loss of the weights that would be kept. It draws no random numbers."""
        # A pretrained model's logits can be too large for bf16 to compare, and fp16 can overflow.
        in_float32 = self.recipe.start_from is not None or self.scaler.enabled
        total = torch.zeros((), device=self.group.device)
        loss = self.parallel_loss if self.workers.count > 1 else self.loss
        with self.evaluating():
            for batch in batches:
                for micro_batch in self._micro_batches(batch):
                    total += loss(micro_batch, exact=in_float32)
        return self.group.sum(total).item()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside the block, the network has the averaged weights and no dropout."""
        self.network.zero_grad()  # frees their memory
        self.loss.eval()
        with self.average.applied():
            yield
        self.loss.train()

    def state_dict(self) -> tuple[Weights, Weights]:
        """The weights to keep (averaged, LoRA merged), and the other tensors that resuming needs.

        All are whole and on the CPU. Every rank must call this.
        """
        parameters = dict(self.network.named_parameters())
        state = {
            f"{kind}/{name}": gather(part, parameters[name]).cpu()
            for kind, name, part in self._tensors()
        }
        means = {name: state[f"average/{name}"] for name in self.average.means}
        kept = lora.merged({name: state[f"trained/{name}"] for name in parameters} | means)
        stored_already = {id(weight) for weight in kept.values()}
        state = {key: tensor for key, tensor in state.items() if id(tensor) not in stored_already}
        return kept, state | {"loss_scale": torch.tensor(self.scaler.scale)}

    def load_state_dict(self, kept: Weights, state: Weights) -> None:
        """The inverse of `state_dict`, on any number of ranks."""
        parameters = dict(self.network.named_parameters())
        stored = {f"{kind}/{n}": w for kind in ("trained", "average") for n, w in kept.items()}
        stored |= state
        for kind, name, part in self._tensors():
            part.copy_(own_rows(stored[f"{kind}/{name}"], parameters[name]).view_as(part))
        self.scaler.resume(float(state["loss_scale"]))

    def _tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """This rank's part of everything that training changes, as (kind, weight's name, part)."""
        # The average comes first, because on loading it shares its source's memory with the
        # network, which the trained weights then overwrite.
        yield from (("average", name, mean) for name, mean in self.average.means.items())
        yield from (("trained", n, local(w)) for n, w in self.network.named_parameters())
        for optimizer in self.optimizers:
            for kind, tensors in optimizer.state.items():
                yield from ((kind, name, tensor) for name, tensor in tensors.items())

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        """This rank's rows of the batch, on its device."""
        rank, ranks = self.group.rank, self.group.size
        passes = min(self.execution.accumulate, -(-len(batch.ids) // ranks))
        parts = batch.split(passes * ranks)[rank::ranks]
        if self._regroups and batch.positions is None:
            parts = [like.sharing_its_start() for part in parts for like in part.by_length()]
        return [part.to(self.group.device) for part in parts]

    def _clip_gradients(self) -> bool:
        """Undo the loss scale, and limit the gradients' norm. Returns whether they can be used."""
        if not self.recipe.clip and not self.scaler.enabled:
            return True
        gradients = [local(weight.grad) for weight in self.weights.values()]
        scale = self.scaler.scale
        norm = self._norm(gradients) / scale
        if self.scaler.overflowed(norm):
            return False
        factor = ((self.recipe.clip or 1e30) / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, factor / scale)
        return True

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        """The length of all gradients as one vector. It stays a tensor, so no GPU is waited for."""
        squares = torch.stack(torch._foreach_norm(gradients)).square().sum()
        return (self.group.sum(squares) if self.execution.fsdp else squares).sqrt()

    def _seed(self, step: int, rank: int) -> None:
        """Dropout follows from the step's number, so a checkpoint needs no random state."""
        seed = hash((self.recipe.seed, step, rank)) % 2**63
        if self.group.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
