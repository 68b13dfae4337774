"""Does to every function that otelprof patches what other tools do, without otelprof and with it.

It takes the libraries to import first. It prints the number of patches, and each difference.
"""

import contextlib
import copy
import importlib
import inspect
import json
import pickle
import re
import sys
import traceback
import warnings
from unittest import mock

import torch
import torch._dynamo

import otelprof
from otelprof.hooks import patch


class Reached(BaseException):
    pass


def inspected(owner, name):
    function = getattr(owner, name)
    attributes = ("__name__", "__qualname__", "__module__", "__doc__", "__dict__", "__wrapped__", "__self__")
    questions = (inspect.isfunction, inspect.isbuiltin, inspect.isgeneratorfunction, inspect.getfile)
    questions += (inspect.signature, inspect.getsource, inspect.getdoc, inspect.getmodule, repr)
    return [
        *(getattr(function, attribute, None) for attribute in attributes),
        # An error of `inspect` names the object's exact type.
        *(str(outcome(question, function)).partition(", got ")[0] for question in questions),
    ]


def pickled(owner, name):
    function = getattr(owner, name)
    return pickle.loads(pickle.dumps(function)).__qualname__, copy.deepcopy(function).__qualname__


def aliased(owner, name):
    alias = type("Aliasing", (), {"alias": getattr(owner, name)})().alias
    return inspect.ismethod(alias), outcome(inspect.signature, alias)


def restored(owner, name):
    stored, function = vars(owner)[name], getattr(owner, name)
    setattr(owner, name, lambda *args: None)
    setattr(owner, name, function)
    try:
        return aliased(owner, name), called(owner, name)
    finally:
        setattr(owner, name, stored)


def mocked(owner, name):
    with mock.patch.object(owner, name, autospec=True) as double:
        return outcome(inspect.signature, double), outcome(
            double, *range(20), unknown=1
        ) is double.return_value


def misused(owner, name):
    if not inspect.isfunction(function := getattr(owner, name)):
        return None
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    takes_anything = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    return None if takes_anything or hasattr(function, "__wrapped__") else outcome(function, unknown=1)


def required_arguments(function):
    parameters = inspect.signature(function).parameters.values()
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    return sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in required)


def levels_left(depth=0):
    try:
        return levels_left(depth + 1)
    except RecursionError:
        return depth


def called(owner, name):
    """The caller that the original sees, how deep it can recurse, and the traceback of what it raises."""
    function, code, seen = getattr(owner, name), CODES[owner, name], []
    if code is None:
        return None

    def stop_at_the_original(frame, event, argument):
        if frame.f_code is code:
            seen.extend([frame.f_back.f_code.co_name, levels_left()])
            raise Reached

    arguments = [mock.MagicMock() for _ in range(required_arguments(function))]
    sys.settrace(stop_at_the_original)
    try:
        function(*arguments)
    except Reached as error:
        seen.extend(frame.name for frame in traceback.extract_tb(error.__traceback__))
    finally:
        sys.settrace(None)
    return seen


def traced(owner, name):
    """With `fullgraph`, Dynamo says why it cannot trace the call, and does not run it."""
    function = getattr(owner, name)
    count = outcome(required_arguments, function)
    arguments = [None] * (count if isinstance(count, int) else 1)
    torch._dynamo.reset()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        torch._dynamo.utils.warn_once_cache.clear()
        compiled = torch.compile(lambda x: (function(*arguments), x + 1), backend="eager", fullgraph=True)
        result = outcome(lambda: len(compiled(torch.ones(1))))
    return str(result).partition("\n")[0], [str(warning.message)[:40] for warning in warned]


def outcome(function, /, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def observe(places):
    uses = (inspected, pickled, aliased, mocked, misused, restored, called, traced)
    return {
        f"{owner.__name__}.{name} when {use.__name__}": re.sub(
            "0x[0-9a-f]+", "", repr(outcome(use, owner, name))
        )
        for use in uses
        for owner, name in places
    }


def patched_places():
    places = {}
    replaced = patch.replaced

    @contextlib.contextmanager
    def note(owner, name, replacement):
        places[owner, name] = None
        with replaced(owner, name, replacement):
            yield

    with mock.patch.object(patch, "replaced", note), otelprof.profile():
        return list(places)


for library in sys.argv[1:]:
    importlib.import_module(library)
PLACES = patched_places()
CODES = {place: getattr(getattr(*place), "__code__", None) for place in PLACES}
without = observe(PLACES)
with otelprof.profile():
    profiled = observe(PLACES)
differences = {key: [without[key], profiled[key]] for key in without if without[key] != profiled[key]}
print(json.dumps([[f"{owner.__name__}.{name}" for owner, name in PLACES], differences]))
