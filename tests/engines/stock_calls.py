"""Records what a stock kernel is handed, so that a baseline's call can be held to the engine's."""

import inspect

import pytest
import torch


class Called(Exception):
    """Stops the caller at its kernel. `args[0]` has the kernel's arguments."""


def recorder(like=None):
    """Return a stand-in for a kernel. Given the real one, it names every argument as that does."""

    def kernel(*args, **options):
        if like is None:
            raise Called(dict(enumerate(args)) | options)
        bound = inspect.signature(like).bind(*args, **options)
        bound.apply_defaults()
        raise Called(bound.arguments)

    if like:
        kernel.__signature__ = inspect.signature(like)
    return kernel


def handed(call, *args, **options):
    with pytest.raises(Called) as called:
        call(*args, **options)
    return called.value.args[0]


def assert_same_call(ours, theirs, same_values=(), ignored=()):
    """Tensors must agree in shape and element size, and those of `same_values` in content too."""

    def described(call):
        given = {name: x for name, x in call.items() if name not in ignored and x is not None}
        return {name: _described(x) for name, x in given.items()}

    differences = described(ours).items() ^ described(theirs).items()
    assert not differences, differences
    for name in same_values:
        assert theirs.get(name) is None or torch.equal(ours[name], theirs[name]), name


def _described(value):
    if isinstance(value, tuple):
        return tuple(map(_described, value))
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.element_size(), value.stride(-1)
    return value
