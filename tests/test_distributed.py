"""Two MPI ranks against one process. Each rank runs this file as a script."""

import numpy as np
import pytest
from support import normal, run_ranks

import nbtrace as nt

DATA = normal(3, 2, 6, 4)  # step, rank, example, feature


def train(how, shares, callbacks, seed):
    """Only rank 1's share of the data uses `rare`, and nobody uses `idle`."""
    w, rare, idle = (nt.tensor(normal(*shape, seed=seed)) for shape in [(4, 3), (4,), (2,)])
    params = [w, rare, idle]
    if callbacks:
        nt.distributed.broadcast(params)
    optimiser = nt.optim.AdamW(params, lr=0.1)
    gm = nt.GradManager().attach(params, callbacks)

    def loss(x, uses_rare):
        return np.mean(np.tanh((x * rare if uses_rare else x) @ w) ** 2)

    def step(batch):
        with gm:
            gm.backward(sum(loss(batch[share], share == 1) for share in shares) / len(shares))
        optimiser.step()
        optimiser.zero_grad()

    if how == "partly":
        loss = nt.partial_trace(loss, fallback=False, trace_gmcallback=True)
    elif how == "wholly":
        step = nt.trace(step)
    for batch in DATA:
        step(batch)
    return [p.numpy() for p in params]


def on_each_rank():
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    expected = train("eager", [0, 1], None, seed=0)
    for how in ("eager", "partly", "wholly"):
        got = train(how, [rank], [nt.distributed.allreduce()], seed=rank)
        for pair in zip(got, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-10)

    x = nt.tensor(np.ones(2, "f4"))
    with nt.GradManager().attach(x, nt.distributed.allreduce(MPI.COMM_WORLD, "sum")) as gm:
        gm.backward(np.sum(x * (rank + 1)))
    np.testing.assert_array_equal(x.grad.numpy(), np.full(2, 3, "f4"), strict=True)
    with pytest.raises(ValueError, match="rank 1 differ"):
        nt.distributed.broadcast(nt.tensor(np.ones(rank + 1)))
    with pytest.raises(ValueError, match='"mean" or "sum"'):
        nt.distributed.allreduce(op="max")
    print("matched")


def test_two_ranks_match_one_process_on_the_joined_batch():
    assert run_ranks(2, __file__).count("matched") == 2


if __name__ == "__main__":
    on_each_rank()
