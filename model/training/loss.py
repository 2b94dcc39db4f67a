"""An objective's loss as a module, which is what DistributedDataParallel and workers can wrap."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from tfm.model.data.batches import Batch
from tfm.model.evaluation.loss import summed_cross_entropy, summed_loss
from tfm.model.kernels.loss import choose_loss
from tfm.model.kernels.switch import add_training_kernels
from tfm.model.transformer import Transformer
from tfm.tokenizer.common.notices import Notify, ignore


class Loss(nn.Module):
    """Calls `function(network, batch)` in mixed precision, on a network that has kernels."""

    def __init__(
        self,
        network: Transformer,
        dtype: torch.dtype = torch.float32,
        function: Callable[..., Any] = summed_cross_entropy,
        *,
        device: torch.device | None = None,
        kernels: bool = True,
        compiled: bool = False,
        notify: Notify = ignore,
    ) -> None:
        """`device` is where the network will train, if it has not been moved there yet.

        `compiled` adds the CPU's compiled kernels, which take half a second to load.
        """
        super().__init__()
        self.network, self.dtype, self.function = network, dtype, function
        device = device or network.device
        if kernels:
            on_cpu = device.type == "cpu" and dtype != torch.float16  # fp16 loses small numbers
            add_training_kernels(network, device, dtype, compiled and on_cpu, notify)
            chosen = choose_loss(summed_loss, network, compiled, notify) if on_cpu else summed_loss
            if chosen is not summed_loss:
                vars(network)["loss_kernel"] = chosen  # `fastest_loss` looks for it there

    def forward(
        self,
        batch: Batch,
        *arguments: Any,
        exact: bool = False,
        function: Callable[..., Any] | None = None,
    ) -> Any:
        """`exact` keeps to float32, whatever `dtype` is. `function` replaces the usual one."""
        is_mixed = self.dtype != torch.float32 and not exact
        with torch.autocast(batch.ids.device.type, self.dtype) if is_mixed else nullcontext():
            return (function or self.function)(self.network, batch, *arguments)
