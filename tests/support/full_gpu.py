from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def room_for(most, going="forward"):
    """Have each convolution run out of memory beyond so many images. Yields the sizes refused."""
    refused = []

    def allocate(maps):
        if len(maps) > most:
            refused.append(len(maps))
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def hook(layer, _, maps):
        if isinstance(layer, nn.Conv2d) and going == "forward":
            allocate(maps)
        elif isinstance(layer, nn.Conv2d) and maps.requires_grad:
            maps.register_hook(allocate)

    with nn.modules.module.register_module_forward_hook(hook):
        yield refused
