"""One of two ranks that train MiniLM: MODEL FOLDER RANK. Fails if a gradient is wrong."""

import copy
import os
import sys
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import onnx2torch_bridge as bridge


def backward(model, rows):
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(1000, 2000, (4, 6), generator=random)[rows]
    target = torch.randn(4, 6, 384, generator=random)[rows]
    tokens = model(ids, attention_mask=torch.ones_like(ids), token_type_ids=torch.zeros_like(ids))
    (tokens - target).square().mean().backward()


def gradients(model):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in found.items()}


def join(folder, rank):
    # The ranks meet through a file, and talk over the loopback interface alone.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=120)}
    distributed.init_process_group("gloo", f"file://{folder}/store", **options)


def main(path, folder, rank):
    join(folder, rank)
    alone = bridge.convert(path)
    replicated, sharded = copy.deepcopy(alone), copy.deepcopy(alone)
    backward(alone, slice(None))
    own_rows = slice(2 * rank, 2 * rank + 2)

    wrapped = DistributedDataParallel(replicated)
    backward(wrapped, own_rows)
    torch.testing.assert_close(gradients(replicated), gradients(alone), rtol=1e-3, atol=1e-6)

    mesh = init_device_mesh("cpu", (2,))
    for module in (*sharded.encoder.layer, sharded):
        fully_shard(module, mesh=mesh)
    backward(sharded, own_rows)
    assert sharded.encoder.layer[0].output.dense.weight.to_local().shape == (192, 1536)
    torch.testing.assert_close(gradients(sharded), gradients(alone), rtol=1e-3, atol=1e-6)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
