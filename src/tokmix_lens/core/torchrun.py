"""The processes of a `torchrun` job. Outside one, everything here does nothing."""

import atexit
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks(NamedTuple):
    """This process's place among those that share a job."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that reports, and writes what is shared."""
        return self.rank == 0

    def add(self, *tensors: Tensor) -> None:
        """Replace each tensor by its sum over the ranks."""
        for tensor in tensors if self.size > 1 else ():
            try:
                dist.all_reduce(tensor)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise ConnectionError(
                    f"Rank {self.rank} of {self.size} has lost another rank, whose own output says why. "
                    "Finished shards and the last checkpoint are kept: run the same job again to go on."
                ) from error

    def wait(self) -> None:
        """Return once every rank has come this far."""
        self.add(torch.zeros(1, device=default_device()))


ALONE = Ranks()


def join() -> Ranks:
    """Join the job that `torchrun` started, unless the user's script already has."""
    if not dist.is_available():
        return ALONE
    if not dist.is_initialized() and "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(default_device())
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return Ranks(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ALONE


def default_device() -> torch.device:
    """This process's own GPU if there is one, else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return torch.device("cuda", index % torch.cuda.device_count())
