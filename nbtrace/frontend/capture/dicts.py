"""An outside dict as traced code sees it. An entry is read and guarded only when asked for."""

import builtins
import copy
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import Any

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.folding import as_key
from nbtrace.frontend.calls.proxies import proxy
from nbtrace.frontend.calls.sourceless import importing
from nbtrace.frontend.guards.objects import BY_VALUE, MISSING, NUMBERS
from nbtrace.frontend.guards.sources import ABSENT, Source, child_label
from nbtrace.frontend.tracers.context import Trace
from nbtrace.frontend.tracers.dispatch import has_traced
from nbtrace.frontend.tracers.regions import Region
from nbtrace.frontend.tracers.unavailable import assigned

_GENERAL: Any = MutableMapping


def _keys_of(real: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(map(pytree.typed_key, real))


class DictMirror(dict[Any, Any]):
    """A store goes into the mirror alone. `first` has each entry as it was read, or MISSING."""

    def __init__(self, trace: Trace, source: Source) -> None:
        self._trace, self.source, self._real = trace, source, trace.recorder.values[source]
        self.first: dict[Any, Any] = {}
        self._is_open = True

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real)

    def close(self) -> None:
        """After the trace, whatever still holds the mirror sees the real entries through it."""
        dict.clear(self)
        self.first, self._is_open = {}, False
        del self._trace

    def label_of(self, key: Any) -> str:
        return child_label(self.source.label, key)

    def _has(self, key: Any) -> bool:
        if not self._is_open:
            dict.update(self, {key: self._real[key]} if key in self._real else {})
        elif not dict.__contains__(self, key) and key not in self.first:
            inputs, recorder, label = self._trace.inputs, self._trace.recorder, self.label_of(key)
            if inputs.is_itself(key):
                source = recorder.call(label, dict.get, self.source, inputs.source_of(key), ABSENT)
            else:
                source = recorder.item(label, self.source, as_key(key))
            self.first[key] = value = self._trace.inputs.wrap(source)
            if value is not MISSING:
                dict.__setitem__(self, key, value)
        return dict.__contains__(self, key)

    __contains__ = _has

    # A dict's own methods would see only the entries that have been read so far.
    keys, values, items, __eq__ = _GENERAL.keys, _GENERAL.values, _GENERAL.items, _GENERAL.__eq__
    update, popitem, clear = _GENERAL.update, _GENERAL.popitem, _GENERAL.clear

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __missing__(self, key: Any) -> Any:
        if not self._has(key):
            if type(self._real) is not defaultdict or self._real.default_factory is None:
                raise KeyError(key)
            factory = self._trace.recorder.attr(self.source.label, self.source, "default_factory")
            self[key] = hooks.callee(self._trace.inputs.wrap(factory))()
        return self[key]

    def get(self, key: Any, default: Any = None) -> Any:
        return assigned(self[key]) if self._has(key := as_key(key)) else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if not self._has(key := as_key(key)):
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        return self.__delitem__(key) if self._has(as_key(key)) else dict.pop(self, key, *default)

    def __setitem__(self, key: Any, value: Any) -> None:
        if has_traced(key):  # a counter, say: each call has another entry
            self._trace.inputs.hand_over(self)
        if isinstance(current_interpreter().scope, Region):
            self._has(key)  # which it keeps where the block does not run
        dict.__setitem__(self, key, value)

    def __delitem__(self, key: Any) -> None:
        self._trace.inputs.hand_over(self)
        raise unsupported(f"deleting `{self.label_of(key)}` cannot be traced.", "Set it to None.")

    def forget(self, key: Any) -> None:
        """Take a store back."""
        dict.__delitem__(self, key)

    def __iter__(self) -> Iterator[Any]:
        if not self._is_open:
            return iter(self._real)
        self._trace.recorder.guard_on(self.source, _keys_of)
        for key in self._real:
            if not isinstance(key, (*BY_VALUE, *NUMBERS, tuple)):
                self._trace.inputs.wrap(self._trace.recorder.constant(type(key).__name__, key))
        return iter([*self._real, *(key for key in dict.keys(self) if key not in self._real)])

    def __reversed__(self) -> Iterator[Any]:
        return reversed([*iter(self)])

    def __len__(self) -> int:
        if not self._is_open:
            return len(self._real)
        added = [key for key in dict.keys(self) if key not in self._real]
        for key in added:
            self._trace.inputs.specialise(self._trace.recorder.item("", self.source, key))
        return self._trace.recorder.guard_on(self.source, len) + len(added)

    def copy(self) -> Any:
        new = self._real.copy() if type(self._real) is defaultdict else {}
        new.clear()
        new.update({key: self[key] for key in self})
        return new

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.copy(), memo)

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(self.copy())

    def stored(self) -> Iterator[tuple[Any, Any]]:
        return ((k, x) for k, x in dict.items(self) if self.first.get(k, MISSING) is not x)


pytree.SPLITTERS["DictMirror"] = lambda mirror: pytree.split(mirror.copy())


class Globals(DictMirror):
    """A module's globals. Python stores into the dict itself."""

    def __init__(self, trace: Trace, source: Source) -> None:
        super().__init__(trace, source)
        own = {k: self._real[k] for k in ("__name__", "__package__", "__spec__") if k in self._real}
        own["__builtins__"] = {**_STANDARD, "__import__": self._import}
        self.first |= own
        dict.update(self, own)

    def label_of(self, key: Any) -> str:
        return str(key)

    def __missing__(self, name: str) -> Any:
        if self._has(name):
            return self[name]
        if name in _STANDARD or name not in vars(builtins):
            raise KeyError(name)
        return self._trace.objects.namespace(vars(builtins))[name]

    def get(self, key: Any, default: Any = None) -> Any:
        return dict.get(self, key, default) if key == "__name__" else super().get(key, default)

    def _import(self, name: str, _: Any, __: Any, names: Any, level: int) -> Any:
        """`from module import name` then reads through the hooks."""
        module = importing(name, self._real, None, names, level)
        return proxy(hooks, module) if names else module


_STANDARD = {
    name: x
    for name, x in vars(builtins).items()
    if type(x).__module__ == "builtins" and (callable(x) or name[0] in "_NE") and name != "_"
}
