"""What the tests of `shard=True` share."""

import pytest
import torch


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, weight_decay=0.1)


def rmsprop(params):
    return torch.optim.RMSprop(params, lr=0.01, momentum=0.5, weight_decay=0.1)


both_layouts = pytest.mark.parametrize("make", [adamw, rmsprop], ids=["parts", "owners"])


def state_elements(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(value.numel() for value in values if torch.is_tensor(value) and value.dim())


def assert_equal_states(twins):
    saved, expected = twins.optimizer.state_dict(), twins.plain.state_dict()
    torch.testing.assert_close(saved["state"], expected["state"], rtol=1e-9, atol=1e-12)
    assert saved["param_groups"] == expected["param_groups"]
