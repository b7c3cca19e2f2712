"""Time a training step of DistilGPT-2 beside `transformers` on PyTorch, and print a Markdown table.

A step is the forward, the backward and AdamW's update, on 4 by 128 tokens in float32, without
dropout. Each system has a process of its own, and the two must agree on every step's loss.
"""

import argparse
import json
import os
import resource
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from compare import TUNED_MALLOC

MODEL, BATCH, LENGTH, RATE, STEPS = "distilbert/distilgpt2", 4, 128, 1e-4, 7


def on_nbtrace():
    import nbtrace as nt

    example = runpy.run_path(str(Path(__file__).parent.parent / "examples/gpt2.py"))
    params, config, _ = example["load"](MODEL)
    params = {name: nt.tensor(params.pop(name)) for name in list(params)}
    step = example["training_step"](params, config, RATE)
    return lambda tokens, targets: step(tokens, targets).item()


def on_torch():
    """With fused attention and the fused optimiser."""
    import torch
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(MODEL, attn_implementation="sdpa").eval()
    optimiser = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def step(tokens, targets):
        logits = model(torch.from_numpy(tokens), use_cache=False).logits.flatten(0, 1)
        value = torch.nn.functional.cross_entropy(logits, torch.from_numpy(targets).ravel())
        value.backward()
        optimiser.step()
        optimiser.zero_grad()
        return value.item()

    return step


SYSTEMS = {"nbtrace": on_nbtrace, "torch": on_torch}


def measure(system):
    step, times, losses = SYSTEMS[system](), [], []
    for text in np.random.default_rng(0).integers(50257, size=(STEPS, BATCH, LENGTH + 1)):
        tokens, targets = text[:, :-1].copy(), text[:, 1:].copy()
        start = time.perf_counter()
        losses.append(step(tokens, targets))
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return {"first": times[0], "step": statistics.median(times[2:]), "peak": peak, "losses": losses}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure)))
        return
    runs = {system: [] for system in SYSTEMS}
    for number in range(args.rounds):
        for system, own in runs.items():
            tuning = TUNED_MALLOC if number % 2 and system != "nbtrace" else {}
            env = os.environ | tuning | {"NBTRACE_CACHE_DIR": ""}
            command = [sys.executable, __file__, "--measure", system]
            own.append(json.loads(subprocess.check_output(command, env=env).splitlines()[-1]))
    np.testing.assert_allclose(*(own[0]["losses"] for own in runs.values()), rtol=1e-4)

    print("| |", " | ".join(SYSTEMS), "|\n|---|---|---|")
    rows = [("Step, s", "step", 1), ("First call, s", "first", 1), ("Peak memory, GB", "peak", 1e9)]
    for title, key, unit in rows:
        cells = (f"{min(run[key] for run in own) / unit:.2f}" for own in runs.values())
        print(f"| {title} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
