"""Programs whose sizes depend on their values, as their fields write them.

Each builder gives a function and its arguments. The gradient is by the first argument.
"""

import numpy as np
from scipy import special
from scipy.spatial import cKDTree


def neighbour_list(atoms=1500):
    """A shifted Lennard-Jones energy over the pairs that a k-d tree finds."""
    rng, side, cutoff = np.random.default_rng(0), round(atoms ** (1 / 3)) + 1, 2.5
    lattice = np.stack(np.meshgrid(*[np.arange(side)] * 3), -1).reshape(-1, 3)[:atoms]

    def energy(positions):
        pairs = cKDTree(positions).query_pairs(cutoff + 0.3, output_type="ndarray")
        i, j = pairs[:, 0], pairs[:, 1]
        r = np.linalg.norm(positions[i] - positions[j], axis=1)
        r = r[r < cutoff]
        return np.sum(4 * (r**-12 - r**-6) - 4 * (cutoff**-12 - cutoff**-6))

    return energy, (1.12 * lattice + 0.05 * rng.normal(size=lattice.shape),)


def stratified_cox(patients=20_000):
    """Cox's partial likelihood, with a baseline hazard for each hospital."""
    rng = np.random.default_rng(1)
    x, hospital = rng.normal(size=(patients, 6)), rng.integers(0, 25, patients)
    time, died = rng.exponential(np.exp(-0.5 * x[:, 0])), rng.random(patients) < 0.7

    def negative_log_likelihood(beta, x, time, died, hospital):
        total = 0.0
        for stratum in np.unique(hospital):
            rows = hospital == stratum
            order = np.argsort(-time[rows])
            eta = (x[rows] @ beta)[order]
            at_risk = np.cumsum(np.exp(eta))
            events = died[rows][order]
            total -= np.sum(eta[events] - np.log(at_risk[events]))
        return total

    return negative_log_likelihood, (np.full(6, 0.1), x, time, died, hospital)


def american_put(paths=20_000, dates=40):
    """Longstaff and Schwartz's regression on the paths that are in the money."""
    noise = np.random.default_rng(2).normal(size=(dates, paths))

    def price(p, noise):
        spot, rate, volatility = p
        strike, dt = 40.0, 1 / len(noise)
        drift = (rate - volatility**2 / 2) * dt
        s = spot * np.exp(np.cumsum(drift + volatility * np.sqrt(dt) * noise, axis=0))
        cash = np.maximum(strike - s[-1], 0)
        for t in range(len(s) - 2, -1, -1):
            cash = cash * np.exp(-rate * dt)
            live = np.where(s[t] < strike)[0]
            if len(live) > 3:
                x = s[t, live] / strike
                basis = np.column_stack([np.ones_like(x), x, x**2])
                fit = np.linalg.lstsq(basis, cash[live], rcond=None)[0]
                payoff = strike - s[t, live]
                exercise = payoff > basis @ fit
                cash[live[exercise]] = payoff[exercise]
        return np.exp(-rate * dt) * cash.mean()

    return price, (np.array([36.0, 0.06, 0.2]), noise)


def escape_time(side=300):
    """The smoothed escape time of a Julia set, which iterates only the points that are left."""
    x0, y0 = (a.ravel() for a in np.meshgrid(*[np.linspace(-1.5, 1.5, side)] * 2))

    def brightness(c, x, y):
        index, image = np.arange(x.size), np.zeros(x.size)
        for n in range(60):
            x, y = x * x - y * y + c[0], 2 * x * y + c[1]
            modulus = x * x + y * y
            gone = modulus > 100
            image[index[gone]] = n + 1 - np.log2(np.log(modulus[gone]) / 2)
            x, y, index = x[~gone], y[~gone], index[~gone]
            if index.size == 0:
                break
        return image.mean()

    return brightness, (np.array([0.3, 0.55]), x0, y0)


def sigma_clipped_fit(pixels=50_000):
    """An emission line's chi-square, after outliers have been rejected until none is left."""
    rng, wavelength = np.random.default_rng(3), np.linspace(-5, 5, pixels)
    flux = 1 + 3 * np.exp(-(wavelength**2) / 0.5) + 0.1 * rng.standard_t(3, pixels)

    def chi_square(p, wavelength, flux):
        residual = flux - p[0] - p[1] * np.exp(-0.5 * ((wavelength - p[2]) / p[3]) ** 2)
        while True:
            keep = np.abs(residual - residual.mean()) < 3 * residual.std()
            if keep.all():
                break
            residual = residual[keep]
        return np.mean(residual**2)

    return chi_square, (np.array([1.0, 2.9, 0.02, 0.5]), wavelength, flux)


def discrete_choice(shoppers=3000):
    """A conditional logit, in which each shopper has a run of rows of their own length."""
    rng = np.random.default_rng(4)
    start = np.r_[0, np.cumsum(rng.integers(2, 30, shoppers))]
    chosen = rng.integers(0, np.diff(start))

    def negative_log_likelihood(beta, features, start, chosen):
        utility, total = features @ beta, 0.0
        for i in range(len(chosen)):
            v = utility[start[i] : start[i + 1]]
            total += np.log(np.sum(np.exp(v - v.max()))) + v.max() - v[chosen[i]]
        return total

    features = rng.normal(size=(start[-1], 5))
    return negative_log_likelihood, (np.full(5, 0.2), features, start, chosen)


def spike_intervals(steps=20_000):
    """The variability of an integrate-and-fire neuron, from the list of its spike times."""

    def variation(p, current):
        v, spikes, dt = 0.0, [], 0.1
        for t in range(len(current)):
            previous = v
            v += dt * (p[0] * current[t] - v) / p[1]
            if v > 1:
                spikes.append(dt * (t + (1 - previous) / (v - previous)))
                v = 0.0
        intervals = np.diff(spikes)
        return intervals.std() / intervals.mean()

    current = 1.3 + 2 * np.random.default_rng(5).normal(size=steps)
    return variation, (np.array([1.1, 10.0]), current)


def projectile_range():
    """A flight with drag, stepped until it meets the ground, and then interpolated."""

    def distance(p):
        speed, angle, drag = p
        position, velocity = np.zeros(2), speed * np.array([np.cos(angle), np.sin(angle)])
        path = [position]
        while position[1] >= 0:
            pull = np.array([0, -9.81]) - drag * np.linalg.norm(velocity) * velocity
            velocity = velocity + 1e-3 * pull
            position = position + 1e-3 * velocity
            path.append(position)
        x, y = np.array(path).T
        return x[-2] + (x[-1] - x[-2]) * y[-2] / (y[-2] - y[-1]) + 0.01 * y.max()

    return distance, (np.array([40.0, 0.7, 0.005]),)


def piecewise_opacity(cells=200_000):
    """An optical depth, with one law of opacity for each range of temperatures."""
    rng = np.random.default_rng(6)

    def depth(p, temperature, density):
        opacity = np.zeros_like(temperature)
        cold, hot = temperature < 150, temperature > 1500
        warm = ~cold & ~hot
        opacity[cold] = p[0] * temperature[cold] ** 2
        opacity[warm] = p[1] * np.sqrt(temperature[warm] - 150)
        opacity[hot] = p[2] * density[hot] * np.log(temperature[hot] - 1499) ** p[3]
        opacity[density > 2] += 0.1 * density[density > 2]
        return np.mean((opacity * density)[density > 0.1])

    fields = rng.lognormal(6, 1.2, cells), rng.lognormal(0, 1, cells)
    return depth, (np.array([2e-4, 0.1, 0.5, 1.5]), *fields)


def binned_counts(events=100_000):
    """A Poisson likelihood of weighted, simulated events, over the bins that they reach."""
    rng = np.random.default_rng(7)
    edges = np.linspace(0, 12, 61)
    observed = np.histogram(rng.gamma(3.0, 1.0, 5000), edges)[0]

    def deviance(p, energy, quality):
        selected = energy[(quality > 0.3) & (energy > 0.2)]
        weights = p[0] * selected ** p[1] * special.expit(p[2] * (selected - 1))
        expected, _ = np.histogram(selected, edges, weights=weights)
        filled = expected > 0
        return 2 * np.sum(expected[filled] - observed[filled] * np.log(expected[filled]))

    return deviance, (np.array([0.05, 0.8, 2.0]), rng.gamma(2.0, 1.0, events), rng.random(events))


SELECTIONS = {
    build.__name__: build
    for build in (
        neighbour_list,
        stratified_cox,
        american_put,
        escape_time,
        sigma_clipped_fit,
        discrete_choice,
        spike_intervals,
        projectile_range,
        piecewise_opacity,
        binned_counts,
    )
}
