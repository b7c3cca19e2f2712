"""Fit a predator and prey model to noisy counts with `scipy.optimize.least_squares`.

The integrator is a Python loop. SciPy gets the compiled residuals and their exact Jacobian.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import nbtrace as nt

NAMES = ["birth", "predation", "death", "growth", "first prey", "first predators"]
TRUTH = np.array([0.55, 0.028, 0.8, 0.024, 33, 6])
GUESS = np.array([0.5, 0.02, 0.9, 0.03, 30, 5])
YEARS, STEPS_A_YEAR = 20, 20


def change(counts, p):
    prey, predators = counts
    return np.array([prey * (p[0] - p[1] * predators), predators * (p[3] * prey - p[2])])


def simulate(p):
    """The classical Runge-Kutta method."""
    path, h = np.zeros((YEARS * STEPS_A_YEAR + 1, 2)), 1 / STEPS_A_YEAR
    path[0] = p[4:]
    for i in range(len(path) - 1):
        a = change(path[i], p)
        b = change(path[i] + h / 2 * a, p)
        c = change(path[i] + h / 2 * b, p)
        d = change(path[i] + h * c, p)
        path[i + 1] = path[i] + h / 6 * (a + 2 * b + 2 * c + d)
    return path


def residuals(log_p, observed):
    return np.log(simulate(np.exp(log_p))[::STEPS_A_YEAR] / observed).ravel()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--noise", type=float, default=0.1, help="relative error of the counts")
    parser.add_argument("--plot", default="ode_fit.png", metavar="FILE")
    args = parser.parse_args()

    years = np.arange(YEARS + 1)
    exact = solve_ivp(lambda t, y: change(y, TRUTH), (0, YEARS), TRUTH[4:], t_eval=years, rtol=1e-9)
    observed = exact.y.T * np.random.default_rng(0).lognormal(0, args.noise, (YEARS + 1, 2))

    compiled, jacobian = nt.trace(residuals), nt.trace(nt.jacobian(residuals))
    fit = least_squares(compiled, np.log(GUESS), jacobian, args=(observed,))
    for name, found, truth in zip(NAMES, np.exp(fit.x), TRUTH, strict=True):
        print(f"{name:16} {found:8.5g}, truly {truth:g}")

    path = simulate(np.exp(fit.x))
    for column, label in enumerate(["prey", "predators"]):
        (line,) = plt.plot(np.linspace(0, YEARS, len(path)), path[:, column], label=label)
        plt.plot(years, observed[:, column], "o", color=line.get_color())
    plt.xlabel("year")
    plt.legend()
    plt.savefig(args.plot)
    print(f"wrote {args.plot}, after {fit.njev} Jacobians")


if __name__ == "__main__":
    main()
