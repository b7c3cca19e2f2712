"""Python's rules for attributes, with descriptors converted and outside state recorded."""

import functools
import types
from collections.abc import MutableMapping
from typing import Any

from nbtrace.core.errors import unsupported
from nbtrace.core.packages import is_users
from nbtrace.frontend.calls.effects import at_run_time
from nbtrace.frontend.calls.proxies import Hooks, is_journalled
from nbtrace.frontend.calls.reflection import Disguise, is_disguised
from nbtrace.frontend.calls.resolver import (
    has_python,
    is_convertible,
    is_function,
    is_pure_module,
    is_singleton,
)
from nbtrace.frontend.calls.sealing import sealed_form
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.guards.objects import (
    BY_VALUE,
    MISSING,
    class_member,
    is_library_class,
    is_ours,
    is_plain_object,
)
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.dispatch import has_traced, plugin_of
from nbtrace.frontend.tracers.leftovers import note_holder


def _is_method(member: Any) -> bool:
    is_bound_otherwise = isinstance(
        member, classmethod | staticmethod | type | types.ClassMethodDescriptorType
    )
    return callable(member) and hasattr(type(member), "__get__") and not is_bound_otherwise


def member_of(kind: type, name: str) -> Any:
    """As `class_member`. In a trace, later calls must find the same in a class of the user's."""
    trace = current_trace()
    if trace is None or not is_users(kind.__module__):
        return class_member(kind, name)
    holder = next((base for base in kind.__mro__ if trace.objects.has_stored(base, name)), None)
    member = class_member(kind, name)
    is_hidden = hasattr(type(class_member(type(kind), name)), "__set__")  # by the metaclass's
    is_itself = type(member) in (types.FunctionType, property) or not hasattr(
        type(member), "__get__"
    )
    if holder or member is MISSING or (is_itself and not is_hidden):
        return (
            trace.objects.get(holder or kind, name) if holder or member is not MISSING else member
        )
    if is_itself or type(member) is functools.cached_property or is_users(type(member).__module__):
        owner = trace.inputs.source_of(kind, kind.__name__)
        key = trace.recorder.constant(name, name)
        return trace.inputs.wrap(
            trace.recorder.call(f"{owner.label}.{name}", class_member, owner, key)
        )
    return member


def is_tracked(x: Any) -> bool:
    """Whether reading or setting its attributes may need more than Python does."""
    kind, trace = type(x), current_trace()
    if issubclass(kind, types.ModuleType | type):
        return bool(trace) and not is_pure_module(
            x.__module__ if isinstance(x, type) else x.__name__
        )
    if kind is super or is_plain_object(kind) or is_journalled(x):
        return True
    if is_library_class(kind):
        return not is_singleton(x)
    return trace is not None and trace.inputs.is_itself(x) and not (is_ours(x) or _is_fixed(x))


def _is_fixed(x: Any) -> bool:
    return is_singleton(x) or (is_function(x) and not is_users(getattr(x, "__module__", "abc")))


def attribute(hooks: Hooks, x: Any, name: str) -> Any:
    if is_disguised(x):
        return getattr(Disguise(x), name)
    if not is_tracked(x):
        return getattr(x, name)
    if (sealed := sealed_form(x)) is not None and not name.startswith("_"):
        return getattr(sealed, name)
    if is_journalled(x):
        value = _at_run_time(hooks, x, name)
    elif type(x) is super:
        value = _inherited(hooks, x, name)
    elif isinstance(x, types.ModuleType):
        trace = active_trace()
        own = trace.objects.namespace(vars(x)).get(name, MISSING)
        value = trace.objects.get(x, name) if own is MISSING else own
    elif isinstance(x, type):
        trace = active_trace()
        stored = (base for base in x.__mro__ if trace.objects.has_stored(base, name))
        value = trace.objects.get(next(stored, x), name)
    else:
        return _of_instance(hooks, x, name)
    if value is MISSING:
        raise AttributeError(f"{x.__class__.__name__!r} object has no attribute {name!r}")
    return value


def _at_run_time(hooks: Hooks, x: Any, name: str) -> Any:
    """Libraries ask any object for special names, which only its class can have."""
    kind = x.__class__
    if _is_method(member := class_member(kind, name)):
        return types.MethodType(member, x)
    if name == "__class__":
        return kind
    if member is MISSING and (name.startswith("__") or issubclass(kind, BY_VALUE)):
        return MISSING
    return at_run_time(hooks, getattr, (x, name, MISSING), {}, Manner(only_looks=True))


def _of_instance(hooks: Hooks, x: Any, name: str) -> Any:
    kind = type(x)
    try:
        if is_convertible(class_member(kind, "__getattribute__")):
            return hooks.special(x, "__getattribute__", name)
        return own_attribute(hooks, x, name)
    except AttributeError:
        if not is_convertible(class_member(kind, "__getattr__")):
            raise
    return hooks.special(x, "__getattr__", name)


def own_attribute(hooks: Hooks, x: Any, name: str) -> Any:
    """As `object.__getattribute__`."""
    kind, trace = type(x), current_trace()
    is_outside = trace is not None and trace.inputs.is_itself(x)
    member, own = class_member(kind, name), _own_dict(x)
    is_own = name in own or (trace is not None and trace.objects.has_stored(x, name))
    if trace and is_outside and name == "__dict__":
        return _Attributes(hooks, x, trace.objects.attributes(x))
    # A library's own property of an outside object is read as an attribute is.
    is_read = trace is not None and is_outside and not trace.objects.has_stores(x)
    is_hooked = is_convertible if is_read else has_python
    if isinstance(member, property) and is_hooked(member.fget):
        return hooks.callee(member_of(kind, name).fget)(x)
    is_cache = type(member) is functools.cached_property and is_hooked(member.func)
    is_described = is_cache or is_convertible(class_member(type(member), "__get__"))
    if is_described and (hasattr(type(member), "__set__") or not is_own):
        if trace and is_outside:
            trace.recorder.guard_on(trace.inputs.source_of(x), functools.partial(_has_own, name))
        if not is_cache:
            return hooks.special(member_of(kind, name), "__get__", x, kind)
        store(x, name, value := hooks.callee(member_of(kind, name).func)(x), is_cache=True)
        return value
    if not is_own and _is_method(member) and not is_users(kind.__module__):
        return getattr(x, name)
    if trace and not is_own and member is not MISSING:
        is_stored = any(trace.objects.has_stored(base, name) for base in kind.__mro__)
        if is_stored or not is_outside:
            seen_member = member_of(kind, name)
            if not hasattr(type(member), "__get__"):
                return seen_member
    if not (trace and is_outside):
        return (
            object.__getattribute__(x, name)
            if is_users(kind.__module__) and has_attribute_hooks(kind)
            else getattr(x, name)
        )
    if (value := trace.objects.get(x, name)) is MISSING:
        raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
    return value


def has_attribute_hooks(kind: type) -> bool:
    return any(is_convertible(class_member(kind, x)) for x in ("__getattr__", "__getattribute__"))


def _own_dict(x: Any) -> Any:
    try:
        return object.__getattribute__(x, "__dict__")
    except AttributeError:
        return {}


def _has_own(name: str, x: Any) -> bool:
    return name in _own_dict(x)


class _Attributes(dict[str, Any]):
    """The `__dict__` of an outside object. A change to it is a store."""

    def __init__(self, hooks: Hooks, owner: Any, attributes: dict[str, Any]) -> None:
        super().__init__(attributes)
        self._owner = owner

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        store(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        cause = "deleting from the `__dict__` of an outside object cannot be traced."
        raise unsupported(cause, "Set the attribute to None.")

    update, setdefault = MutableMapping.update, MutableMapping.setdefault
    popitem, clear = MutableMapping.popitem, MutableMapping.clear

    def pop(self, name: str, *default: Any) -> Any:
        return self.__delitem__(name) if name in self else super().pop(name, *default)


def _inherited(hooks: Hooks, proxy: Any, name: str) -> Any:
    """An attribute of `super()`."""
    bases = proxy.__self_class__.__mro__
    later = bases[bases.index(proxy.__thisclass__) + 1 :]
    plugin = plugin_of(proxy.__self__)
    if plugin and (own := plugin.inherited(proxy.__self__, name, later)) is not MISSING:
        return own
    member = member_of(next((base for base in later if name in vars(base)), object), name)
    if isinstance(member, property) and member.fget:
        return hooks.callee(member.fget)(proxy.__self__)
    is_data = (
        member is not MISSING and not hasattr(type(member), "__get__") and not callable(member)
    )
    return member if is_data else getattr(proxy, name, MISSING)


def set_attribute(hooks: Hooks, x: Any, name: str, value: Any) -> None:
    """With MISSING, delete it."""
    kind, trace, is_deleted = type(x), current_trace(), value is MISSING
    arguments = (name,) if is_deleted else (name, value)
    special, builtin = ("__delattr__", delattr) if is_deleted else ("__setattr__", setattr)
    is_shared = isinstance(x, types.ModuleType | type)
    is_of_library = is_shared and not is_users(x.__module__ if isinstance(x, type) else x.__name__)
    is_outside = trace is not None and trace.inputs.is_itself(x) and not is_ours(x)
    note_holder(x)
    is_foreign = is_outside and not is_shared and not _takes_stores(x, value)
    if is_journalled(x) or is_of_library or is_foreign:
        at_run_time(hooks, builtin, (x, *arguments), {}, Manner(is_used=False))
    elif not is_tracked(x):
        builtin(Disguise(x) if is_disguised(x) else x, *arguments)
    elif isinstance(x, types.ModuleType) and not is_deleted:
        active_trace().objects.namespace(vars(x))[name] = value
    elif is_convertible(class_member(kind, special)):
        hooks.special(x, special, *arguments)
    else:
        set_own_attribute(hooks, x, name, value)


def _takes_stores(x: Any, value: Any) -> bool:
    """A library's object does so once it gets what is traced. Its methods are then converted."""
    if is_library_class(type(x)):
        return has_traced(value) or active_trace().objects.has_stores(x)
    return is_plain_object(type(x)) or type(x) is types.FunctionType


def set_own_attribute(hooks: Hooks, x: Any, name: str, value: Any) -> None:
    """As `object.__setattr__`, or with MISSING as `object.__delattr__`."""
    member, values = class_member(type(x), name), () if value is MISSING else (value,)
    function = isinstance(member, property) and (member.fset if values else member.fdel)
    if has_python(function):
        hooks.callee(function)(x, *values)
    elif is_convertible(
        class_member(type(member), special := "__set__" if values else "__delete__")
    ):
        hooks.special(member_of(type(x), name), special, x, *values)
    elif isinstance(member, property) and not function:
        raise AttributeError(f"property {name!r} of {type(x).__name__!r} object has no setter")
    else:
        store(x, name, value)


def store(x: Any, name: str, value: Any, is_cache: bool = False) -> None:
    trace = current_trace()
    if trace and (isinstance(x, type | types.ModuleType) or trace.inputs.is_itself(x)):
        if value is MISSING:
            trace.inputs.hand_over(x)
            raise unsupported("deleting an outside attribute cannot be traced.", "Set it to None.")
        trace.objects.put(x, name, value, is_cache)
    elif is_cache:
        note_holder(x)
        vars(x)[name] = value
    else:
        base: Any = next(b for b in type(x).__mro__ if not is_users(b.__module__))
        base.__delattr__(x, name) if value is MISSING else base.__setattr__(x, name, value)
