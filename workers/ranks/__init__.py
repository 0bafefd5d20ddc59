"""Runs one replica as several processes (ranks), joined by torch.distributed.

Read lockstep.py first: every rank runs the same worker, and rank 0 broadcasts each message and each
step. rendezvous.py connects the ranks, process_group.py holds the collectives and the rules for
errors, and shards.py tracks the weights of which a rank holds only a shard.
"""
