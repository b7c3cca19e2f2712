"""Follow one loss and its gradient through the compiler."""

import argparse

import numpy as np

import nbtrace as nt


def loss(gain, x):
    scaled = x * gain / np.sqrt(np.mean(x**2, axis=1, keepdims=True))
    return np.sum(np.tanh(scaled))


def show(title, text):
    print(f"\n--- {title} ---\n{text}")


def main():
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    gain, x = np.ones(256, np.float32), np.ones((4096, 256), np.float32)
    report = nt.inspect(nt.value_and_grad(loss))(gain, x)

    rows = (f"{stage.name:24}{stage.seconds * 1e3:6.2f} ms" for stage in report.stages)
    show("The passes", "\n".join(rows))
    show("As traced: the forward, then the backward", report["traced"])
    show("What simplify changed", report["simplify"].diff())
    show("After fusion: the loss and its gradient share one sweep over x", report["fusion"])

    kernel = max(report.kernels, key=lambda kernel: len(kernel.source))
    show(f"{kernel.name}: vectorised, and cut into tasks for the threads", kernel.source)
    show("The start of its LLVM IR", "\n".join(kernel.llvm.splitlines()[:25]))


if __name__ == "__main__":
    main()
