"""What several test modules need."""

import functools
import importlib
import inspect

import pytest

BOTH = ("auto", "gloo")


def on_ranks(*counts, transports=("auto",)):
    """Make a test run on real ranks. Its other arguments come from `parametrize` and fixtures."""

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, count, transport, **arguments):
            ranks(count, transport).run(_call, body.__module__, body.__name__, arguments)

        extra = inspect.signature(lambda ranks, count, transport: None).parameters
        own = inspect.signature(body).parameters
        test.__signature__ = inspect.Signature([*extra.values(), *own.values()])
        test = pytest.mark.parametrize("transport", transports)(test)
        return pytest.mark.parametrize("count", counts)(test)

    return decorate


def _call(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
