"""What a call means. Nothing is frozen, or run as if constant, unless it is listed as pure."""

import enum
import functools
import inspect
import sys
import types
from collections import deque
from typing import Any

import numpy as np

from nbtrace.core.packages import CONVERTED_AT_NEED, is_users, library_of, package_of
from nbtrace.frontend.convert.syntax import HOOKS
from nbtrace.frontend.guards.objects import CODE, WRAPPING, is_plain_object
from nbtrace.frontend.tracers.context import name_of


class Answer(enum.Enum):
    """An overload comes before any of these, where its arguments call for it."""

    CONVERT = "it is Python, and is traced in turn"
    FOLD = "it is pure, so it runs now; or before each call, if it is given outside objects"
    READ = "it only reads state, so it runs before each call"
    RUN = "the program calls it, in order and on the path taken"
    REFUSE = "it cannot be repeated"


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only hold, pass on and compare the objects that they are given, so tracers serve.
GENERIC = names(
    "abc bisect builtins collections collections_abc contextlib copy dataclasses enum functools "
    "heapq inspect itertools numbers operator types typing weakref"
)
_PURE = GENERIC | names(
    "array ast base64 binascii cmath contextvars datetime decimal fractions hashlib json keyword "
    "math pathlib re sre statistics string struct textwrap unicodedata zlib "
    "numpy scipy pandas sklearn"
)
_PURE_FUNCTIONS = names(
    "sys.exc_info sys.exception sys.exit sys.getsizeof sys.intern os.fspath posix.fspath nt.fspath "
    "pprint.pformat argparse.Namespace"
) | {
    f"{module}.{name}"
    for module in ("posixpath", "ntpath")
    for name in ("basename", "dirname", "join", "normpath", "split", "splitext")
}
_READS = names(
    "os._Environ.__getitem__ os._Environ.copy logging.getLogger contextvars.ContextVar.get "
    "os.cpu_count posix.cpu_count multiprocessing.context.BaseContext.cpu_count"
)
_REFUSED = names("threading.Condition.wait threading.Condition.wait_for")

# The parts of pure packages that use files, the terminal, the clock, random numbers or settings.
_IMPURE = tuple(
    names(
        "builtins.print builtins.input builtins.open builtins.exit builtins.quit "
        "contextlib.redirect_ contextlib.chdir pathlib.Path. pathlib._local.Path. "
        "datetime.datetime.now datetime.datetime.utcnow datetime.datetime.today "
        "decimal.getcontext decimal.setcontext decimal.localcontext "
        "numpy.random. numpy.load numpy.save numpy.fromfile numpy.genfromtxt numpy.fromregex "
        "numpy.memmap numpy.ndarray.tofile numpy.ndarray.dump numpy.lib._npyio numpy.lib.npyio. "
        "numpy.lib.format. numpy.seterr numpy.set_printoptions numpy.printoptions numpy.info "
        "numpy.lib._utils_impl. "
        "numpy.ctypeslib. scipy.io. scipy.stats._qmc. scipy.sparse._matrix_io. pandas.io. "
        "pandas.plotting. pandas._config. pandas._libs.tslibs.timestamps.Timestamp.now "
        "sklearn._config. datetime.date.today"
    )
)

_CONTAINERS = (list, dict, set, deque, tuple, frozenset)
_HOLDING = (functools.partial, types.SimpleNamespace, slice, issubclass, callable, property)

# By name: those that change a container and give nothing, and all that change one.
GIVING_NOTHING = names("append appendleft extend extendleft insert remove clear add discard put")
CHANGING = GIVING_NOTHING | names(
    "pop popleft popitem sort reverse rotate move_to_end difference_update intersection_update "
    "heappush heappop heapify heapreplace heappushpop insort_left insort_right"
)
# These compare or add the items of what they are given.
LOOKING_INSIDE = names(
    "sorted min max sum prod sort index count remove nlargest nsmallest heappush heappop heapify "
    "bisect_left bisect_right insort_left insort_right"
)


def only_holds(function: Any) -> bool:
    """Whether it keeps or moves the objects that it is given, and does not look at them."""
    owner, name = getattr(function, "__objclass__", function), name_of(function)
    if owner in _CONTAINERS and owner is not function:
        return name not in LOOKING_INSIDE and name not in ("extend", "update")
    is_exception = isinstance(owner, type) and issubclass(owner, BaseException)
    return is_exception or owner is object or function in _HOLDING or name == "__new__"


def is_function(x: Any) -> bool:
    """Whether it is code, as opposed to an object that can be called and may have state."""
    if isinstance(x, CODE):
        return True
    if type(x).__module__ == "typing":
        return False
    return callable(x) and not is_plain_object(type(x)) and hasattr(x, "__name__")


def module_of(function: Any) -> str:
    if type(function) is types.FunctionType:
        return str(function.__globals__.get("__name__"))
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    if isinstance(owner, type):  # a method of a built-in class
        return owner.__module__
    is_wrapper = not isinstance(function, type) and is_users(getattr(function, "__module__", "abc"))
    return str(
        (not is_wrapper and getattr(function, "__module__", None)) or type(function).__module__
    )


def package_name(function: Any) -> str:
    """A C module such as `_heapq` counts as the one that it serves. The user's are all ''."""
    return (library_of(module_of(function)) or "").lstrip("_")


def resolve(function: Any) -> Answer:
    """For a function or a class. A method comes without its object."""
    module = module_of(function)
    if isinstance(function, type):
        if is_users(module) and is_plain_object(function):
            return Answer.CONVERT
        if issubclass(function, BaseException):
            return Answer.FOLD
    elif type(function) is types.FunctionType and (
        is_convertible(function) or HOOKS in function.__code__.co_freevars
    ):
        return Answer.REFUSE if inspect.iscoroutinefunction(function) else Answer.CONVERT
    if is_users(module) or name_of(function).endswith("(vectorized)"):
        return Answer.RUN
    if hasattr(function, "__wrapped__") and not is_users(function.__module__):
        module = function.__module__  # that of the function inside a decorator's
    return _by_name(module.lstrip("_"), getattr(function, "__qualname__", name_of(function)))


@functools.cache
def _by_name(module: str, name: str) -> Answer:
    full = f"{module}.{name}"
    if full in _READS or full in _REFUSED:
        return Answer.READ if full in _READS else Answer.REFUSE
    is_pure = package_of(module) in _PURE and not full.startswith(_IMPURE)
    return Answer.FOLD if is_pure or full in _PURE_FUNCTIONS else Answer.RUN


def reads_the_clock(function: Any, args: Any) -> bool:
    """pandas and NumPy take these words for dates."""
    is_word = any(type(x) is str and x in ("now", "today") for x in args)
    return is_word and package_name(function) in ("numpy", "pandas")


def is_convertible(x: Any) -> bool:
    if type(x) is not types.FunctionType:
        return False
    module = x.__globals__.get("__name__")
    return is_users(module) or (module == "collections" and x.__qualname__.startswith(WRAPPING))


def is_library_python(x: Any) -> bool:
    is_python = type(x) is types.FunctionType
    return is_python and library_of(x.__globals__.get("__name__")) in CONVERTED_AT_NEED


def has_python(x: Any) -> bool:
    """Whether it is a function that may be converted, whoever wrote it."""
    return is_convertible(x) or is_library_python(x)


def is_pure_module(module: object) -> bool:
    """Whether what it defines is taken not to change."""
    return (library_of(module) or "").lstrip("_") in (*_PURE, "nbtrace")


def is_singleton(x: Any) -> bool:
    """Whether a pure package has made this object as it was imported, like `stats.norm`."""
    module = type(x).__module__
    if module == "typing":
        return True
    if not is_pure_module(module) or package_of(module) in GENERIC or isinstance(x, np.ndarray):
        return False
    return any(x is own for own in vars(sys.modules.get(module, sys)).values()) and not isinstance(
        x, np.random.RandomState
    )
