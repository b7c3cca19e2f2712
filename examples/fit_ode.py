"""Fit a predator and prey model to noisy counts, and give each parameter's standard error.

The model calls `solve_ivp` as it would without nbtrace. `least_squares` gets the compiled residuals
and their exact Jacobian.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import nbtrace as nt

NAMES = ["birth", "predation", "death", "growth", "first prey", "first predators"]
TRUTH = np.array([0.55, 0.028, 0.8, 0.024, 33, 6])
GUESS = np.array([0.5, 0.02, 0.9, 0.03, 30, 5])
YEARS = np.arange(21)


def change(t, counts, birth, predation, death, growth):
    prey, predators = counts
    return [prey * (birth - predation * predators), predators * (growth * prey - death)]


def simulate(p, times):
    return solve_ivp(change, times[[0, -1]], p[4:], t_eval=times, args=p[:4], rtol=1e-8).y


def residuals(log_p, observed):
    return np.log(simulate(np.exp(log_p), YEARS) / observed).ravel()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--noise", type=float, default=0.1, help="relative error of the counts")
    parser.add_argument("--plot", default="ode_fit.png", metavar="FILE")
    args = parser.parse_args()
    if not 0 <= args.noise <= 1:
        parser.error("--noise must be from 0 to 1")
    if not Path(args.plot).parent.is_dir():
        parser.error(f"there is no folder for --plot {args.plot}")

    noise = np.random.default_rng(0).lognormal(0, args.noise, (2, len(YEARS)))
    observed = simulate(TRUTH, YEARS) * noise

    compiled, jacobian = nt.trace(residuals), nt.trace(nt.jacobian(residuals))
    fit = least_squares(compiled, np.log(GUESS), jacobian, args=(observed,))

    # The covariance of the logarithms gives each parameter's relative error.
    variance = fit.fun @ fit.fun / (len(fit.fun) - len(fit.x))
    found = np.exp(fit.x)
    errors = found * np.sqrt(variance * np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
    for name, value, error, truth in zip(NAMES, found, errors, TRUTH, strict=True):
        print(f"{name:16} {value:8.5g} +- {error:.3g}, truly {truth:g}")

    times = np.linspace(0, YEARS[-1], 400)
    curves = zip(["prey", "predators"], simulate(found, times), observed, strict=True)
    for label, curve, counts in curves:
        (line,) = plt.plot(times, curve, label=label)
        plt.plot(YEARS, counts, "o", color=line.get_color())
    plt.xlabel("year")
    plt.legend()
    plt.savefig(args.plot)
    print(f"wrote {args.plot}, after {fit.njev} Jacobians")


if __name__ == "__main__":
    main()
