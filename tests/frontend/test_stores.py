"""What a call stores outside is what the plain function stores, views and single elements too."""

import contextlib
import types
import weakref

import numpy as np
import pytest
from support import assert_same

import nbtrace as nt


def traced(fn):
    return nt.trace(fn, backend="numpy")


@pytest.mark.parametrize("dtype", ["f8", ">f4", "?"])
def test_elements_that_a_call_does_not_write_keep_what_others_write_meanwhile(dtype):
    out = np.zeros((8, 2), dtype)
    elsewhere = weakref.proxy(out)  # like another thread, it gives the trace no way to see it

    @traced
    def fill(array, row):
        array[row[0]] = 1
        nt.debug_print("{}", row[0] + 4)

    def write_meanwhile(text):
        if text.isdigit():
            elsewhere[int(text)] = 1

    with contextlib.redirect_stdout(types.SimpleNamespace(write=write_meanwhile)):
        for row in range(4):
            fill(out, np.array([row]))
    assert out.all()


def views(box, x, i):
    box.parts = [box.flat[:4].reshape(2, 2).T, box.flat[4:], nt.stop_gradient(box.flat)]
    box.flat *= 2
    box.row, box.last = x[i, 1 : i + 2], np.split(x, [len(x) - 1])[1]
    box.left, box.right = np.split(x + 1, 2, axis=1)


def test_a_stored_view_follows_its_base():
    def run(fn):
        box, seen = types.SimpleNamespace(flat=np.arange(6.0)), []
        for i, rows in [(0, 3), (1, 3), (2, 3), (2, 3), (2, 3), (1, 5)]:
            fn(box, x := np.arange(rows * 4.0).reshape(rows, 4), i)
            x += 100
            box.flat += 1
            box.parts[1] += 10
            seen.append([np.array(y) for y in (box.flat, *box.parts, box.row, box.last, box.left)])
            del box.parts, box.row, box.last
        return seen

    assert_same(run(traced(views)), run(views))


def test_a_stored_reshape_of_what_is_written():
    def fn(box, x):
        x += 1
        box.flat = x.reshape(shape := [4, 1])
        shape.reverse()

    box, run = types.SimpleNamespace(), traced(fn)
    run(box, np.eye(2))
    assert_same(box.flat, np.array([[2.0], [1], [1], [2]]))
    with pytest.raises(nt.TraceError, match="not contiguous"):
        run(box, np.eye(2).T)


def test_a_stored_view_stays_where_it_was_taken():
    def fn(box, x):
        box.rest = x[(start := np.array(1)) :]
        start += 1

    traced(fn)(box := types.SimpleNamespace(), np.arange(3))
    assert box.rest.tolist() == [1, 2]


def test_a_stored_view_keeps_its_gradient():
    box = types.SimpleNamespace()
    keep = traced(lambda p: setattr(box, "head", p[:2]))
    assert nt.grad(lambda p: keep(p) or box.head.sum())(np.ones(3)).tolist() == [1, 1, 0]


def test_text_that_is_made_of_traced_values_can_be_shown_later(capsys):
    def fn(x):
        message = f"{(x < 0).sum()} below {x.min():.1f}"
        print(message)
        return x + 1

    assert traced(fn)(np.ones(1)) == 2
    assert "below" in capsys.readouterr().out


def test_tied_tensors():
    box = types.SimpleNamespace(encoder=nt.tensor(np.eye(2, 3)))
    traced(lambda: setattr(box, "decoder", box.encoder.T))()
    box.encoder += 1
    assert_same(box.decoder.numpy(), np.eye(3, 2) + 1)


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x[x.argmax(), ...],
        lambda x: [y := x + 1, y[1:]],
        lambda x: [(y := x + 1)[:2], y[1:]],
        lambda x: [y := np.zeros(3), y[1:]],
    ],
)
def test_a_view_that_cannot_be_stored_as_one_is_refused(stored):
    box = types.SimpleNamespace()
    with pytest.raises(nt.TraceError, match=r"test_stores.py:\d+: .* only a copy"):
        traced(lambda x: setattr(box, "kept", stored(x)))(np.ones(3))
    assert vars(box) == {}


def test_state_that_is_kept_by_the_id_of_an_array():
    def run(wrap):
        params, speeds = [np.ones(1), np.full(1, 2.0)], {}

        @wrap
        def step():
            for p in params:
                speeds[id(p)] = 0.9 * speeds.get(id(p), 0.0) + p
                p -= 0.1 * speeds[id(p)]

        for _ in range(4):
            step()
        return params, len(speeds)

    assert_same(run(traced), run(lambda fn: fn))


@pytest.mark.parametrize(
    "text",
    [
        lambda x: f"loss {x.sum():.1f}",
        lambda x: repr(x),
        lambda x: str(nt.tensor(x)),
        lambda x: (f"{x[0]}".upper() + "|".join(map(str, x)), x),
    ],
)
def test_text_that_is_made_of_traced_values_is_that_of_each_call(text):
    fn = traced(text)
    for x in np.ones(3), np.arange(3.0):
        assert_same(fn(x), text(x))


@pytest.mark.parametrize(
    "key",
    [
        lambda x: {f"{x[0]}": x},
        nt.grad(lambda x: x[0] * {"0": 1.0}.get(str(x.argmax()))),
        lambda x: str(x[0]) == "1",
    ],
)
def test_such_text_is_no_key(key):
    with pytest.raises(nt.TraceError, match=r"test_stores.py:\d+: this use of text"):
        traced(key)(np.ones(3))
