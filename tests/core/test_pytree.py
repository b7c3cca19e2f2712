import dataclasses
from collections import OrderedDict, defaultdict, namedtuple

from nbtrace.core import pytree

Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object


@dataclasses.dataclass
class Doubling:
    a: int

    def __post_init__(self):
        self.a *= 2
        self.extra = -self.a


def test_a_round_trip_keeps_types_order_and_does_not_initialise_again():
    tree = [Point(1, (2,)), {"b": Frozen(3), "a": Doubling(2)}, OrderedDict(z=5), defaultdict(int)]
    leaves, structure = pytree.flatten(tree)
    assert leaves == [1, 2, 3, 4, -4, 5]
    rebuilt = pytree.unflatten(structure, leaves)
    assert rebuilt == tree and [*map(type, rebuilt)] == [*map(type, tree)]
    assert list(rebuilt[1]) == ["b", "a"] and rebuilt[1]["a"].extra == -4 and rebuilt[3][0] == 0


def test_keys_that_compare_equal_give_different_structures():
    assert len({pytree.flatten({key: None})[1] for key in (0, False, 0.0, -0.0)}) == 4


def test_leaves_like_matches_dicts_by_key():
    _, structure = pytree.flatten({"a": 0, "b": (0, 0)})
    assert pytree.leaves_like(structure, {"b": [2, 3], "a": 1}) == [1, 2, 3]
    for other in [{"a": 1, "c": (2, 3)}, {"a": 1, "b": 2}, [1, (2, 3)], {"a": (1,), "b": (2, 3)}]:
        assert pytree.leaves_like(structure, other) is None
