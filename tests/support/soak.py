"""Eight threads use all of cudamem at once, with every byte checked; then nothing may be left.

Run it alone on the GPU, since it watches the driver's free count. It needs under 20 GiB of device
memory, 16 GiB of RAM and 2 GiB of temporary files.

    cd tests && python -m support.soak --seconds 180
"""

import argparse
import collections
import sys
import tempfile
from functools import partial
from pathlib import Path

import cudamem as cm
from cudamem.runtime.options import format_size, parse_size
from support import MIB, levels
from support.soak_actions import Actor, World

THREADS = 8


def act(actor, first, going):
    for name in first:
        actor.do(name)
    while going():
        actor.do()
    actor.finish()


def soak(folder, seconds, seed, largest):
    world = World(folder, largest, seed)
    print(f"{cm.Device().name}, seed {seed}, libraries: {', '.join(world.libraries) or 'none'}")
    actors = [Actor(world, number, seed) for number in range(THREADS)]
    first = [partial(act, actor, actor.weights) for actor in actors]
    later = [partial(act, actor, ()) for actor in actors]
    failures = levels.soak(first, later, seconds, world.pools, world.libraries)
    counts = sum((actor.counts for actor in actors), collections.Counter())
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    print(f"{counts.total()} actions, {format_size(sum(a.checked for a in actors))} checked")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="after a short warm-up")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--largest", default="160MiB", help="the size of the largest buffer")
    options = parser.parse_args()
    largest = max(parse_size(options.largest, "--largest"), MIB)
    with tempfile.TemporaryDirectory() as folder:
        failures = soak(Path(folder), options.seconds, options.seed, largest)
    print(*failures or ["passed"], sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
