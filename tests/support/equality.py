"""How equal two results must be."""

import torch

# Sums taken in another order differ in their last bits, and a few training steps spread that.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def assert_same(actual, expected, tolerance=0.0, where="result"):
    """Compare nested values: key order, shapes and dtypes too. Tensors must be plain ones."""
    if isinstance(expected, torch.Tensor):
        assert type(actual) in (torch.Tensor, torch.nn.Parameter), f"{where} is a {type(actual).__name__}"
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, msg=lambda m: f"{where}: {m}")
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), f"{where} has keys {list(actual)}, not {list(expected)}"
        for key, value in expected.items():
            assert_same(actual[key], value, tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where} has {len(actual)} items, not {len(expected)}"
        for index, value in enumerate(expected):
            assert_same(actual[index], value, tolerance, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert abs(actual - expected) <= tolerance * (1 + abs(expected)), f"{where} is {actual}, not {expected}"
    else:
        assert actual == expected, f"{where} is {actual!r}, not {expected!r}"
