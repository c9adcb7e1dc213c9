"""Which of two nodes can be reached from the start? After ProsQA (Hao et al., 2024). Chance is 50%.

The graph is two separate paths of 1-4 edges each, shuffled. Both candidates end a path of the same length, so
only following the edges tells them apart.
"""

import random
from typing import Any

NODES = "abcdefghijkl"


def draw_graph(rng: random.Random) -> dict[str, Any]:
    hops = rng.randint(1, 4)
    nodes = rng.sample(NODES, 2 * (hops + 1))
    path, decoy = nodes[: hops + 1], nodes[hops + 1 :]
    steps = [f"{path[i]} {path[i + 1]}" for i in range(hops)]
    edges = steps + [f"{decoy[i]} {decoy[i + 1]}" for i in range(hops)]
    rng.shuffle(edges)
    first, second = rng.sample([path[-1], decoy[-1]], 2)
    return {
        "prompt": f"{' , '.join(edges)} . {first} or {second} from {path[0]} ?",
        "steps": steps,
        "completion": path[-1],
    }
