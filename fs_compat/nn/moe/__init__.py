"""A mixture of experts that are spread over ranks."""

from fs_compat.nn.moe.moe_layer import MOELayer
from fs_compat.nn.moe.top2gate import Top2Gate

__all__ = ["MOELayer", "Top2Gate"]
