"""Picks a rank's device, and connects it to the replica's other ranks."""

import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ...stages.launch.environment import NODE
from ...stages.options.common import ModelOptions
from ...transport.channel import Channel
from ...transport.errors import ConfigError
from ...transport.messages import Load, Rendezvous
from .process_group import TIMEOUT, world


def own_device(options: ModelOptions) -> torch.device:
    """Select and return this rank's device. With NODE set, the others may run elsewhere."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if options.device == "cpu" or (options.device is None and present is None):
        return torch.device("cpu")
    kind = str(options.device or present).partition(":")[0]
    count = torch.accelerator.device_count() if present and present.type == kind else 0
    needed = 1 if NODE in os.environ else options.rank_count
    if count < needed:
        raise ConfigError(
            f"parallel: makes {options.rank_count} ranks, each with a {kind} device of its own, "
            f"and {count} are visible; lower the degrees, or give the stage more devices"
        )
    torch.accelerator.set_device_index(index := int(os.environ["LOCAL_RANK"]))
    return torch.device(kind, index)


def join(channel: Channel, load: Load, device: torch.device) -> None:
    """Create torch's default process group.

    Rank 0 listens on a free port, and the parent passes that on to the other ranks. On one machine
    all traffic stays on loopback, whereas torch by default listens on every interface."""
    host, rank, size = os.environ.get(NODE, "127.0.0.1"), load.rank, load.rank_count
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
    timeout = timedelta(seconds=load.options.init_timeout)
    if rank == 0:
        listener = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
        port = listener.getsockname()[1]
        channel.send_now(Rendezvous(host, port))
        store = TCPStore(host, port, size, True, timeout, master_listen_fd=listener.detach())
    else:
        channel.send_now(Rendezvous())
        answers = channel.receive(block=True)
        if not answers or not isinstance(address := answers[0], Rendezvous):
            raise SystemExit  # The parent gave up before rank 0 was listening.
        store = TCPStore(address.host, address.port, size, False, timeout)
    backend = "gloo"
    if device.type != "cpu":  # Control messages use gloo, to stay off the device's queue.
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(backend, timeout=TIMEOUT, world_size=size, rank=rank, store=store)
    world()  # Created now, while all ranks are at the same point.
