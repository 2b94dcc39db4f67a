"""The training step: batch, forward, loss, backward, clip, optimizer step.

It is the same for every objective, and for one device or many. loop.py repeats it, and
validates and saves in between.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tfm.model.data.batches import Batch
from tfm.model.device import torch_dtype
from tfm.model.evaluation.loss import hidden_states
from tfm.model.layers import Block
from tfm.model.objectives.objective import Objective, Sums
from tfm.model.storage.lora import merged
from tfm.model.storage.record import Execution, Values
from tfm.model.training import lora
from tfm.model.training.distributed import ProcessGroup, gather, local, own_rows
from tfm.model.training.execution import repays_compiled_kernels, wrap_blocks
from tfm.model.training.loss import Loss
from tfm.model.training.optimizer import (
    LossScaler,
    WeightAverage,
    Weights,
    lr_multiplier,
    make_optimizers,
)
from tfm.model.training.workers import WorkerParallel, Workers, count_workers
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import Notify, ignore


class Trainer:
    """A network with everything that its training changes: optimizers, average and loss scale."""

    def __init__(
        self,
        network: Transformer,
        objective: Objective,
        execution: Execution,
        group: ProcessGroup,
        notify: Notify = ignore,
        keeps_adapter: bool = False,
    ) -> None:
        """With `keeps_adapter`, LoRA's weights are saved alone and not merged into the model."""
        self.network, self.objective, self.execution = network, objective, execution
        self.group, self.keeps_adapter = group, keeps_adapter
        self.recipe = recipe = objective.recipe
        if recipe.lora:
            self._seed(step=0, rank=0)
            lora.add_adapters(network, recipe.lora, objective.new_weights)
        dtype = torch_dtype(execution.precision)
        self.loss = Loss(
            network,
            dtype,
            objective.loss,
            device=group.device,
            kernels=execution.kernels,
            compiled=repays_compiled_kernels(network.config, recipe),
            notify=notify,
        )
        self.loss.train()
        self.blocks: list[nn.Module] = [m for m in network.modules() if isinstance(m, Block)]
        wrap_blocks(self.blocks, execution)
        self.workers = Workers(count_workers(network.config, execution), execution.threads)
        self.parallel_loss: nn.Module
        if self.workers.count > 1:
            self.parallel_loss = WorkerParallel(self.loss, self.workers)
        elif execution.fsdp:
            self.parallel_loss = group.shard(self.loss, self.blocks)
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
        on_cpu = group.device.type == "cpu"
        self._regroups = recipe.padded and execution.kernels and on_cpu and not wrapped
        self.average = WeightAverage(self.weights, recipe.average)
        self.scaler = LossScaler(enabled=dtype == torch.float16)
        self._gradient_scale: Tensor | float = 1.0  # what clipping multiplied the gradients by

    def step(self, step: int, progress: float) -> tuple[Sums, Batch]:
        """Train on one batch. Returns this rank's share of the mean metrics, and the batch.

        `step` counts from 1, and `progress` runs from 0 to 1 over the budget. A rank is one process
        of a run on many devices; on one device there is only rank 0.
        """
        recipe = self.recipe
        self._seed(step, self.group.rank)
        self.network.zero_grad()

        # 1. Batch. It follows from the seed and the step, so resuming needs no saved position.
        batch = self.objective.batch(self.network, step, progress)
        count = self.objective.count(batch)

        means: Sums = {}
        # There is one micro-batch, unless gradients are accumulated to save memory.
        for micro_batch in self.group.syncing_last(self.parallel_loss, self._micro_batches(batch)):
            # 2. Forward and 3. loss. Dividing by the whole batch's count gives each target the
            # same weight, whichever micro-batch it is in.
            sums = _named(self.parallel_loss(micro_batch), micro_batch)
            # 4. Backward. Ranks average their gradients, and we want the sum.
            (sums["loss"] / count * self.scaler.scale * self.group.size).backward()
            means = {name: means.get(name, 0) + x.detach() / count for name, x in sums.items()}

        with torch.no_grad():
            # 5. Clip: shorten a gradient that is too long, so that one odd batch does no harm.
            if not self._clip_gradients():  # they overflowed in fp16, so the step is skipped
                return means, batch

            # 6. Step: move the weights against their gradients (optimizer.py).
            multiplier = lr_multiplier(recipe.schedule, step, recipe.warmup, progress)
            self.workers.map(lambda optimizer: optimizer.step(step, multiplier), self.optimizers)
            self.average.update(step)
        return means, batch

    @torch.no_grad()
    def score(self, fixed: list[Batch]) -> Values:
        """The mean metrics of the weights that would be kept. It draws no random numbers."""
        # A pretrained model's logits can be too large for bf16 to compare, and fp16 can overflow.
        in_float32 = self.recipe.start_from is not None or self.scaler.enabled
        loss = self.parallel_loss if self.workers.count > 1 else self.loss
        totals: Sums = {}
        count = 0
        self.network.zero_grad()  # frees their memory
        self.loss.eval()
        with self.average.applied():
            for batch in self.objective.validation_batches(self.network, fixed):
                count += self.objective.count(batch)
                for micro_batch in self._micro_batches(batch):
                    sums = _named(loss(micro_batch, exact=in_float32), micro_batch)
                    totals = {name: totals.get(name, 0) + x for name, x in sums.items()}
        self.loss.train()
        return {name: self.group.sum(total).item() / count for name, total in totals.items()}

    @torch.no_grad()
    def layer_sizes(self, batch: Batch) -> Values:
        """After a step: each block's gradient norm, and the root mean square of its output.

        The outputs are those for the start of one row, in a pass of its own, which is cheap and
        leaves the step untouched.
        """
        sizes: Sums = {}
        for number, block in enumerate(self.blocks):
            gradients = [local(w.grad) for w in block.parameters() if w.grad is not None]
            if gradients:
                sizes[f"gradient_{number}"] = self._norm(gradients) / self._gradient_scale
        if not self.execution.compile:  # where a hook would make each block compile again
            outputs: list[Tensor] = []
            with contextlib.ExitStack() as stack:
                for block in self.blocks:
                    hook = block.register_forward_hook(lambda _, __, output: outputs.append(output))
                    stack.enter_context(hook)
                row = batch.take(torch.tensor([0]), width=64).to(self.group.device)
                self.loss.eval()(row, function=hidden_states)
                self.loss.train()
            for number, output in enumerate(outputs):
                sizes[f"activation_{number}"] = output.float().square().mean().sqrt()
        return {name: float(size) for name, size in sizes.items()}

    def state_dict(self) -> tuple[Weights, Weights]:
        """The weights to keep (the averaged ones), and the other tensors that resuming needs.

        All are whole and on the CPU. Every rank must call this.
        """
        parameters = dict(self.network.named_parameters())
        state = {
            f"{kind}/{name}": gather(part, parameters[name]).cpu()
            for kind, name, part in self._tensors()
        }
        means = {name: state[f"average/{name}"] for name in self.average.means}
        kept = {name: state[f"trained/{name}"] for name in self._saved_weights()} | means
        kept = kept if self.keeps_adapter else merged(kept)
        stored_already = {id(weight) for weight in kept.values()}
        state = {key: tensor for key, tensor in state.items() if id(tensor) not in stored_already}
        state |= {f"objective/{name}": x.cpu() for name, x in self.objective.state.items()}
        return kept, state | {"loss_scale": torch.tensor(self.scaler.scale)}

    def frozen_weights(self) -> Weights:
        """Those that `state_dict` leaves out. Every rank must call this."""
        saved, everything = self._saved_weights(), self.network.named_parameters()
        return {name: gather(local(w), w) for name, w in everything if name not in saved}

    def load_state_dict(self, kept: Weights, state: Weights) -> None:
        """The inverse of `state_dict`, on any number of ranks."""
        parameters = dict(self.network.named_parameters())
        stored = {f"{kind}/{n}": w for kind in ("trained", "average") for n, w in kept.items()}
        stored |= state
        for kind, name, part in self._tensors():
            part.copy_(own_rows(stored[f"{kind}/{name}"], parameters[name]).view_as(part))
        self.scaler.resume(float(state["loss_scale"]))
        own = (key for key in state if key.startswith("objective/"))
        self.objective.state |= {key.removeprefix("objective/"): state[key] for key in own}

    def _saved_weights(self) -> Weights:
        return self.weights if self.keeps_adapter else dict(self.network.named_parameters())

    def _tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """This rank's part of everything that training changes, as (kind, weight's name, part)."""
        # The average comes first, because on loading it shares its source's memory with the
        # network, which the trained weights then overwrite.
        yield from (("average", name, mean) for name, mean in self.average.means.items())
        yield from (("trained", n, local(w)) for n, w in self._saved_weights().items())
        for optimizer in self.optimizers:
            for kind, tensors in optimizer.state.items():
                yield from ((kind, name, tensor) for name, tensor in tensors.items())

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        """This rank's rows of the batch, on its device."""
        rank, ranks = self.group.rank, self.group.size
        passes = min(self.execution.accumulate, math.ceil(batch.groups / ranks))
        parts = batch.split(passes * ranks)[rank::ranks]
        if self._regroups and batch.positions is None:
            parts = [rows.with_shared_prefix() for part in parts for rows in part.by_length()]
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
        longest = self.recipe.clip or 1e30  # --clip 0 means no limit
        factor = (longest / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, factor / scale)
        self._gradient_scale = factor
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


def _named(result: tuple[Tensor, Sums], batch: Batch) -> Sums:
    """An objective's loss and its other metrics, in one dict. A filler counts for nothing."""
    sums = {"loss": result[0]} | {name: x.float() for name, x in result[1].items()}
    return {name: 0 * x for name, x in sums.items()} if batch.is_filler else sums
