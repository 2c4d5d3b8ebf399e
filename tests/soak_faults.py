"""Seeded faults on one cluster: after each, the next step must equal a single process's.

python -m tests.soak_faults [COUNT] [FIRST_SEED]
"""

import statistics
import sys
from collections import Counter

from tqdm import trange

import parakit as pk
from tests.cluster.scenarios import WORLD_SIZE, seeded_fault, survive

MOST_SECONDS = 2


def main(count=200, first_seed=0):
    seconds, places = [], Counter()
    with pk.Cluster(WORLD_SIZE, device="cpu") as cluster:
        for seed in trange(first_seed, first_seed + count, disable=None):
            fault = seeded_fault(seed)
            try:
                # Fresh models put faults into the first steps too, where FSDP2 and DDP set themselves up.
                seconds.append(survive(cluster, fault, 3 * seed, fresh=seed % 4 == 0))
            except BaseException as error:
                error.add_note(f"Seed {seed}: {fault}")
                raise
            places[fault.place] += 1
        cluster.execute("import psutil; process = psutil.Process()")
        descriptors, threads = cluster.pull("process.num_fds(), process.num_threads()", ranks=0)[0]
    print(f"{count} of {count} faults recovered: {dict(places)}")
    print(f"Until the error: median {statistics.median(seconds):.3f} s, most {max(seconds):.3f} s")
    print(f"Rank 0 ends with {descriptors} descriptors and {threads} threads.")
    if max(seconds) > MOST_SECONDS:
        sys.exit(f"Too slow: the limit is {MOST_SECONDS} s.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
