"""The sharded optimizer, AdaScale and the gradient scalers."""

from typing import TYPE_CHECKING

from fs_compat.nn._exports import lazy_exports

if TYPE_CHECKING:
    from fs_compat.optim.adascale import AdaScale, AdaScaleWrapper
    from fs_compat.optim.grad_scaler import GradScaler
    from fs_compat.optim.oss import OSS

__all__ = ["OSS", "AdaScale", "AdaScaleWrapper", "GradScaler"]
__getattr__, __dir__ = lazy_exports(__name__)
