"""The methods of a storage that the CPU build refuses on `cuda`."""

import torch
from torch import UntypedStorage


def _copy_to(storage, device):
    return torch.empty(storage.nbytes(), dtype=torch.uint8, device=device).untyped_storage().copy_(storage)


def install(library):
    torch_resize, torch_clone, torch_to = UntypedStorage.resize_, UntypedStorage.clone, UntypedStorage.to

    def resize_(storage, size):
        if not storage.is_cuda:
            return torch_resize(storage, size)
        library.resize_storage(storage._cdata, size)
        return storage

    def clone(storage):
        return _copy_to(storage, storage.device) if storage.is_cuda else torch_clone(storage)

    def to(storage, *, device, **options):
        if torch.device(device).type == "cuda":
            return _copy_to(storage, device)
        return torch_to(storage, device=device, **options)

    UntypedStorage.resize_, UntypedStorage.clone, UntypedStorage.to = resize_, clone, to
