"""How often `best_k`, and each index alone, finds the true k; and how often noise is called noise.

The vote's weights were chosen on seed 0. Other seeds draw sets that they have never met.
"""

import argparse
from collections import defaultdict

import numpy as np

import dkm
from benchmarks.generated_sets import CLUSTERED, UNCLUSTERED, clustered, unclustered
from benchmarks.measure import print_header, print_row
from dkm.selection.consensus import INDICES


def share(hits: list[bool]) -> str:
    return f"{sum(hits)} of {len(hits)}"


def judge_clustered(numbers: range, init: str) -> None:
    errors = defaultdict(list)
    print_header("Clusters", "best_k right", "Found to have clusters", "Wrong with no caution")
    for place, kind in enumerate(CLUSTERED):
        right, found = [], []
        silent = 0
        for number in numbers:
            rows, k = clustered(kind, np.random.default_rng([number, place]))
            last = (2 * k, max(10, 2 * k), max(20, k + 5))[number % 3]
            sweep = dkm.sweep(rows, range(2, last + 1), init=init)
            right.append(sweep.best_k == k)
            found.append(bool(sweep.has_clusters))
            silent += sweep.best_k != k and not sweep.cautions
            errors["The vote"].append(sweep.best_k - k)
            for name, choice in sweep.choices.items():
                errors[INDICES[name].title].append(choice - k)
        print_row(kind, share(right), share(found), silent)

    print_header("Index", "Right", "Too few", "Too many")
    for title, misses in sorted(errors.items(), key=lambda item: -item[1].count(0)):
        print_row(title, *(f"{np.mean(np.sign(misses) == sign):.0%}" for sign in (0, -1, 1)))


def judge_unclustered(numbers: range, init: str) -> None:
    print_header("One cloud", "Found to have none", "Unclear", "Found to have clusters")
    for place, kind in enumerate(UNCLUSTERED):
        verdicts = []
        for number in numbers:
            rows = unclustered(kind, np.random.default_rng([number, place, 1]))
            sweep = dkm.sweep(rows, range(2, (11, 21, 41)[number % 3]), init=init)
            verdicts.append(sweep.has_clusters)
        print_row(kind, *map(verdicts.count, (False, None, True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sets", type=int, default=15, help="of each kind")
    parser.add_argument("--init", default="auto")
    options = parser.parse_args()
    numbers = range(1_000 * options.seed, 1_000 * options.seed + options.sets)
    judge_clustered(numbers, options.init)
    judge_unclustered(numbers, options.init)


if __name__ == "__main__":
    main()
