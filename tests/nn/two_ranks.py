"""Trains under DistributedDataParallel on two ranks that fitted their scalers to different rows."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

import gpuscale as gs
from tests.nn.cases import assert_matches, skewed


def train(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=90), 2, rank)
    shards = [skewed("yeo-johnson", seed=seed) for seed in range(2)]
    x, y = shards[rank], shards[rank].sum(1, keepdim=True)
    scale = gs.PowerTransformer().fit(x).to_torch()
    unscale = gs.StandardScaler().fit(y).to_torch(invert=True)
    scale(x)
    model = torch.nn.Sequential(scale, torch.nn.Linear(3, 1), unscale)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.01)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(parallel(x), y))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert_matches(scale(x), gs.PowerTransformer().fit(shards[0]).transform(x), "yeo-johnson")
    outputs = [torch.empty_like(y) for _ in shards]
    dist.all_gather(outputs, model(shards[0]).detach())
    assert torch.equal(*outputs)
    dist.destroy_process_group()
    print(f"rank {rank} agrees", flush=True)


if __name__ == "__main__":
    # Forking, before any thread has started, spares importing torch twice more.
    torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, start_method="fork")
