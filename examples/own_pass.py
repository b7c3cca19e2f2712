"""Write a pass: `log(1 + x)` becomes `log1p(x)`, which stays accurate where `x` is tiny.

No default pass does this, since it changes the result by more than rounding.
"""

import argparse

import numpy as np

import nbtrace as nt


def use_log1p(graph):
    def rule(builder, node):
        if node.op.name != "log":
            return None
        (result,) = node.results
        found = nt.ir.match(result, ("log", ("add", 1, "x")))
        return builder.emit("log1p", found["x"]) if found else None

    return nt.ir.rewrite(graph, rule)


def growth(rates):
    return np.sum(np.log(1 + rates))


def main():
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    rates = np.full(1000, 1e-20)
    passes = [use_log1p, *nt.passes.default_pipeline()]
    print(nt.inspect(growth, passes=passes)(rates)["use_log1p"].diff())
    print(f"as written: {nt.trace(growth)(rates):g}")
    print(f"with the pass: {nt.trace(growth, passes=passes)(rates):g}")


if __name__ == "__main__":
    main()
