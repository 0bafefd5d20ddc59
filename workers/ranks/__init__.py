"""A replica of several processes, joined by torch.distributed."""
