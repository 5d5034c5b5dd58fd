"""Buffers that DDP has to send in every step."""

import torch
import torch.distributed as dist


def with_changing_buffer(net, entries):
    def drift(net, *_):
        net.queue.add_(dist.get_rank())

    net.register_buffer("queue", torch.zeros(entries))
    net.register_forward_hook(drift)
    return net
