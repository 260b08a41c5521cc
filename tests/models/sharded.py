"""One of two ranks that shard architectures: FOLDER RANK NAME... Fails if a gradient is wrong."""

import sys

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import onnx2torch_bridge as bridge
from tests.models.architectures import ARCHITECTURES, original
from tests.models.two_processes import gradients, join


def main(folder, rank, names):
    join(folder, rank)
    mesh = init_device_mesh("cpu", (2,))
    for name in names:
        ours, theirs = bridge.convert(f"{folder}/{name}.onnx"), original(name)
        inputs = ARCHITECTURES[name].inputs(4)
        for model in (ours, theirs):
            fully_shard(model.get_submodule(ARCHITECTURES[name].block), mesh=mesh)
            fully_shard(model, mesh=mesh)
            model(*(x.chunk(2)[rank] for x in inputs)).square().mean().backward()
        found, expected = (
            {key: gradient.flatten() for key, gradient in gradients(model).items()}
            for model in (ours, theirs)
        )
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
