"""Functions of one vector, in which values decide sizes. Each compiles once for all `INPUTS`."""

import numpy as np
from scipy.spatial import KDTree, cKDTree
from support import normal

# Mixed signs; then none positive, all positive, and one positive.
INPUTS = [normal(24), normal(24, seed=3) * 2, -abs(normal(24)), abs(normal(24, seed=1))]
INPUTS.append(np.where(np.arange(24) == 5, 0.7, INPUTS[2]))

CANCELLING, SIZED, GROWING, FOREIGN = [], [], [], []


def among(cases):
    return lambda function: cases.append(function) or function


@among(CANCELLING)
def logarithm_where_positive(x):
    r, m = np.zeros_like(x), x > 0
    r[m] = np.log(x[m])
    return r


@among(CANCELLING)
def power_in_place(x):
    a = x.copy()
    a[a > 0] = a[a > 0] ** -1.5
    return a


@among(CANCELLING)
def reductions(x):
    m = x > -0.2
    return x[m].sum(), np.sum(np.sqrt(x[x > 0])), x[~m].max(initial=-9), (x[m] > 1).any()


@among(CANCELLING)
def mean_and_spread(x):
    kept = x[abs(x) > 0.3]
    return kept.mean(), kept.std(), kept.var(ddof=1), len(kept), kept.min()


@among(CANCELLING)
def augmented(x):
    y, w, m = np.cos(x), x[::-1], x > 0
    y[m] += x[m] * w[m]
    y[~m] /= np.sqrt(-x[~m])
    return y


@among(CANCELLING)
def several_axes(x):
    a, out = x.reshape(2, 3, 4), np.ones((2, 3, 4))
    m, rows, columns = a > 0, a[..., 0] > 0, x[:4] > 0
    out[m] = np.sqrt(a[m])
    out[rows] *= a[rows] / a[rows].sum(1, keepdims=True) + np.log(a[rows][:, :1])
    out[..., columns] -= a[..., columns] ** 2
    out[0, :, columns] += a[1, :, columns]
    return out, a[rows].sum(0), a[:, x[:3] > 0].sum((1, 2))


@among(CANCELLING)
def a_mask_of_a_selection(x):
    positive = x[x > 0]
    return np.log(positive[positive < 1]).sum()


@among(SIZED)
def integer_powers_that_are_masked_out(x):
    n = (3 * x).astype(int)
    return (2 ** n[n >= 0]).sum() * x[0]


@among(CANCELLING)
def in_a_loop(x):
    total, group = 0.0, np.arange(24) % 20
    for j in range(20):
        own = (group != j) & (x > 0)
        total = 0.9 * total + np.sum(np.log(x[own]) * j)
    return total


@among(SIZED)
def results(x):
    a = x.reshape(4, 6)
    return x[x > 0], a[a[:, 0] > 0][:, x[:6] < 0], np.nonzero(a > 0), np.where(x > 1)


@among(SIZED)
def masks_beside_index_arrays(x):
    a, m = x.reshape(4, 6), x[:4] > 0
    b = a.copy()
    b[m, np.argmax(a[m], 1)] = 0
    return b, a[np.ix_(m, x[:6] > 0)].sum()


@among(SIZED)
def neighbours(x):
    y = np.sort(x[x > -0.5])
    return np.diff(y, 2), y[1:] * y[:-1], np.cumsum(y[::-1]), y[:3], y[-2:], np.roll(y, 1), y.prod()


@among(SIZED)
def sizes_from_different_masks_that_agree(x):
    return x[x > 0] * x[::-1][x[::-1] > 0] + np.arange((x > 0).sum())


@among(SIZED)
def a_length_that_needs_an_element(x):
    y = np.append(x[x > 0], 1.0)
    z = y[y > 0]
    return np.concatenate([[0], np.diff(z)]) * z


@among(SIZED)
def products(x):
    a = np.sin(np.outer(x, np.arange(1, 41)))
    b = a[x > 0]
    return b.T @ b, b @ a.T, b @ b.T, x[x > 0] @ b


@among(SIZED)
def groups(x):
    labels, total = np.rint(x).astype(int), 0.0
    for label in np.unique(labels):
        members = np.sort(x[labels == label])
        total += members[-1] * np.median(members) + len(members)
    return total


@among(SIZED)
def counted(x):
    n = np.rint(abs(x) * 2).astype(int)
    return np.bincount(n, x), np.repeat(x, n), np.unique(n, return_counts=True)


@among(SIZED)
def traced_bounds(x):
    i, j = np.argmax(x), np.argmin(x)
    y = x.copy()
    y[i:j] *= 2
    y[j:] = x[j:] ** 2
    return y, x[i:j], x[j:i:-2], x[-i:], x[i : i + 3].sum(), np.zeros((i, 2)) + x[:2]


@among(SIZED)
def ranges(x):
    n = np.argmax(x)
    return np.arange(n) * x[0], np.arange(0, n / 7, 0.3), np.linspace(x[0], 1, n), np.eye(n, 2)


@among(SIZED)
def runs_of_rows(x):
    ends, total = np.cumsum(x > 0), 0.0
    for i in range(23):
        run = x[ends[i] // 2 : ends[i + 1]]
        total += np.cumsum(run) @ np.sin(run)
    return total


@among(SIZED)
def in_a_branch(x):
    y = x[x > 0] * 2 if x[0] > 0 else np.cumsum(x[x < 0])
    if len(y) > 3:
        y = y[1:] - y[:-1]
    return np.sin(y), y.size


@among(SIZED)
def sizes_that_are_fixed_but_differ(x):
    return (x[:3] if x[0] > 0 else np.exp(x[5:])) * 2


@among(SIZED)
def written_with_sizes_found_equal_in_a_loop(x):
    y, z = x[x > 0] * 1, x[-x < 0]
    for i in range(20):
        y += np.sin(y * z) / (i + 9)
    return y


@among(GROWING)
def a_carry_shrinks(x):
    live, total = x, 0.0
    while live.size:
        live = live[abs(live) < 3] * 1.3 + 0.2 * np.sign(live[abs(live) < 3])
        total += np.sum(live**2)
    return total


@among(GROWING)
def a_carry_grows(x):
    path = x[:1]
    for i in range(60):
        path = np.append(path, np.sin(path.mean() + x[i % 24]))
    return path


@among(GROWING)
def rows_are_stacked(x):
    rows = np.empty((0, 2))
    for i in range(23):
        if x[i] > 0:
            rows = np.vstack([rows, x[i : i + 2]])
    return rows


@among(GROWING)
def a_list_grows_in_a_branch(x):
    kept = [x[0]]
    if x[1] > 0:
        kept.append(x[2] * 2)
        kept.append(x[3])
    elif x[4] > 0:
        kept.append(x[5])
    return np.array(kept), len(kept), kept[-1], kept[0], sum(kept), kept


@among(GROWING)
def both_sides_append(x):
    out = []
    for value in x:
        if value > 0:
            out.append(np.sqrt(value))
        else:
            out.append(-value)
    return np.array(out)


@among(GROWING)
def records(x):
    best = [x[0]]
    for value in x:
        if value > best[-1]:
            best.append(value)
    return np.diff(best), max(best), np.array(best[1:]), [2 * b for b in best]


@among(GROWING)
def a_comprehension_chooses(x):
    return np.array([v * v for v in x if v > 0 if v < 1.5]), sum((v for v in x if v > 0), x[0])


@among(GROWING)
def a_list_grows_in_a_while(x):
    t, y, history = 0.0, x[:2], []
    while t < 40:
        t, y = t + 0.7 + y[0] ** 2 / 9, (0.9 * y + np.sin(t / 9) / 9)[::-1]
        history.append((t, y))
    times, states = np.array([t for t, _ in history]), np.stack([y for _, y in history])
    return times @ states, history[-1], history[2], len(history), history


@among(GROWING)
def until_enough(x):
    found, y = [], x[0]
    while len(found) < 40:
        y = np.sin(0.5 * y + len(found) + x[1]) if y > -0.8 else -y
        if y > -0.8:
            found.append(y)
    return np.mean(found), bool(found)


@among(GROWING)
def inner_loops_append(x):
    out = []
    for i in range(20):
        y = abs(x[i])
        while y > 0.5:
            y = y * 0.7
            if y > 0.45:
                out.append(y * i)
    return np.array(out) if out else np.zeros(1)


@among(GROWING)
def pairs_of_positions(x):
    pairs = [(0, 1)]
    for i in range(24):
        for j in range(i):
            if abs(x[i] - x[j]) < 0.1:
                pairs.append((i, j))
    total = 0.0
    for i, j in pairs:
        total += (x[i] - x[j]) ** 2
    return total, np.array(pairs), x[[i for i, _ in pairs]]


@among(GROWING)
def a_break_ends_it(x):
    out = []
    for value in x:
        out += [value, 2 * value]
        if value > 1:
            break
    return np.array([1.0] + out), np.concatenate([np.array(out), x[:1]])  # noqa: RUF005


@among(GROWING)
def newton_in_a_loop(x):
    y = np.zeros(len(x))
    for t in range(1, len(x)):
        z = y[t - 1]
        while abs(z + 0.1 * z**3 - 0.5 * y[t - 1] - x[t]) > 1e-13:
            z -= (z + 0.1 * z**3 - 0.5 * y[t - 1] - x[t]) / (1 + 0.3 * z * z)
        y[t] = z
    return y


@among(GROWING)
def as_python_numbers(x):
    return x[x > 0].tolist(), x[:4].reshape(2, 2).tolist(), x[3].item() * 2


@among(GROWING)
def the_best_of_many_starts_as_none(x):
    best, least = None, np.inf
    for i in range(600):
        trial = x[i % 23 : i % 23 + 2] * (1 + i / 999)
        if trial.prod() < least:
            best, least = (i, trial), trial.prod()
    at, found = best
    return found * at, least


@among(GROWING)
def the_previous_may_be_none(x):
    previous, total = None, x[0]
    for i in range(600):
        if x[i % 24] > 0:
            if previous is not None:
                total += np.sin(x[i % 24] - previous) / 99
            previous = x[i % 24]
    return total + (0.0 if previous is None else previous)


@among(GROWING)
def assigned_only_in_a_while(x):
    y = 9 + x[0] ** 2
    while y > 1:
        step = 0.01 * y + 0.001 * x[1] ** 2
        y -= step
    return step, y


@among(FOREIGN)
def pairs_from_a_tree(x):
    points = x.reshape(12, 2)
    i, j = cKDTree(points).query_pairs(0.9, output_type="ndarray").T
    return np.sum((points[i] - points[j]) ** 2)


@among(FOREIGN)
def a_set_of_pairs(x):
    points, total = x.reshape(12, 2), x[0]
    for i, j in KDTree(points).query_pairs(1.5):
        total = total + np.linalg.norm(points[i] - points[j])
    return total


@among(FOREIGN)
def nearest_neighbours(x):
    points = x.reshape(12, 2)
    _, nearest = cKDTree(points).query(points, k=3)
    return points[nearest[:, 1:]] - points[:, None]


@among(FOREIGN)
def those_in_a_ball(x):
    points = x.reshape(12, 2)
    return points[np.array(cKDTree(points).query_ball_point(points[0], 1.0), int)].sum(0)


def loss_of(function):
    """A smooth number that follows from all the floats of its result."""

    def total(y):
        if isinstance(y, tuple):
            return sum([total(part) for part in y])
        return np.sum(np.sin(y * 1.0)) if not isinstance(y, list) else 0.0

    return lambda x: total(function(x)) + x[0]
