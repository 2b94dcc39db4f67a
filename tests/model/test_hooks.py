import pytest
import torch

from tests.support.models import tiny_network
from tfm.model.kernels.switch import with_kernels
from tfm.tokenizer.common.errors import UsageError

IDS = torch.tensor([[3, 1, 4, 1, 5]])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("prepare", [lambda network: network, with_kernels], ids=["plain", "fast"])
def test_neurons_are_what_down_reads(gated, prepare):
    network = tiny_network(gated=gated)
    read, seen = [], []
    down = network.decoder.blocks[1].feed_forward.down
    handle = down.register_forward_pre_hook(lambda module, inputs: read.append(inputs[0]))
    network(IDS)
    handle.remove()
    with torch.no_grad():
        prepare(network)(IDS, hooks={"decoder.1.feed_forward.neurons": seen.append})
    torch.testing.assert_close(seen, read)


@pytest.mark.parametrize("hook", [lambda x: x[:, :1], lambda x: x[0, 0], lambda x: 0.0])
def test_a_replacement_of_another_shape_is_refused(hook):
    with pytest.raises(UsageError, match=r"decoder\.0\.resid_post.*\(1, 5, 16\)"):
        tiny_network()(IDS, hooks={"decoder.0.resid_post": hook})
