"""Holds an op to its promise: it names a bad argument, and writes nothing."""

import pytest
import torch


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_each_fault_is_refused(call, valid_arguments, faults):
    """A fault is an argument's name, a bad value for it, and a pattern of the message."""
    call(*valid_arguments().values())
    for name, value, message in faults:
        arguments = {**valid_arguments(), name: value}
        before = {key: x.clone() for key, x in arguments.items() if isinstance(x, torch.Tensor)}
        with pytest.raises(ValueError, match=message):
            call(*arguments.values())
        assert all(torch.equal(arguments[key], x) for key, x in before.items()), message
