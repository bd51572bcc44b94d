"""Trains under DDP and FSDP on two ranks that fitted their scalers to different rows."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import gpuscale as gs
from tests.nn.cases import HARD_COLUMNS, assert_matches, every_route, skewed


def fits(rank):
    """The ranks differ in how many quantiles they have, and in whether they need float64."""
    years = torch.tensor(HARD_COLUMNS["new years"]).float().repeat(20)[:, None]
    x = torch.cat([skewed("box-cox", (200, 2)), years], 1)
    x = x if rank == 0 else skewed("box-cox", (50, 3), seed=1)
    power = gs.PowerTransformer().fit(x)
    quantile = gs.QuantileTransformer(n_quantiles=100).fit(power.transform(x))
    return x, power, quantile, gs.LogTransformer(offset="auto", base=10).fit(x[:, :1])


def model_of(power, quantile, target):
    layers = power.to_torch(), quantile.to_torch(), torch.nn.Linear(3, 1), target.to_torch(True)
    return torch.nn.Sequential(*layers)


def train(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=90), 2, rank)
    own, *scalers = fits(rank)
    x, power, quantile, _ = fits(0)
    model = model_of(*scalers)
    model(own)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.001)
    for _ in range(3):
        optimizer.zero_grad()
        # The second call's broadcast must leave alone what the first saved for the backward pass.
        (parallel(x).mean() + parallel(x).mean()).backward()
        optimizer.step()
    for layer, scaler, given in ((model[0], power, x), (model[1], quantile, power.transform(x))):
        for z in every_route(layer, given):
            assert_matches(z, scaler.transform(given), "yeo-johnson")
    outputs = [torch.empty(len(x), 1) for _ in range(2)]
    dist.all_gather(outputs, model(x).detach())
    assert torch.equal(*outputs)

    if torch.__version__ >= "2.13":  # Older releases may lack FSDP on the CPU.
        z = fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))(x)
        z.sum().backward()
        assert torch.equal(z, outputs[0])
    dist.destroy_process_group()
    print(f"rank {rank} agrees", flush=True)
    os._exit(0)  # In torch 2.6, freeing the DDP model can deadlock with a thread of gloo's.


if __name__ == "__main__":
    # Forking, before any thread has started, spares importing torch twice more.
    torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, start_method="fork")
