"""What other processes run for a test file that would be slow for them to import."""

from tdinterop import distributed


def gather_shares(rank, shares):
    return distributed.all_gather(shares[rank])
