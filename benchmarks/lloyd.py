"""Time Lloyd iterations in dkm and its peers, from the same start, on data in memory.

Each library runs in a process of its own, after one untimed iteration that loads its code.
Unset OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE first if they are set: they can slow the peers.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.measure import hardware, in_new_process, print_header, print_row, timed, wcss
from benchmarks.peers import DKM, PEERS, Contestant, installed_peers
from benchmarks.workloads import WORKLOADS, forgy_start


@dataclass(frozen=True)
class Timing:
    seconds: float
    iterations: int  # that were really run
    scaled: bool  # from `iterations` to the number asked for
    wcss: float


def race(contestant: Contestant, file: Path, k: int, iterations: int, repeats: int) -> Timing:
    rows = np.load(file)
    start = forgy_start(rows, k)
    allowed = min(iterations, contestant.most_iterations or iterations)
    # dkm chooses its kernels by the size of the job, so only the real rows compile them all.
    contestant.lloyd(rows if contestant == DKM else rows[: 8 * k], start, min(3, allowed))
    seconds, (centers, done) = timed(lambda: contestant.lloyd(rows, start, allowed), repeats)
    scaled = done == allowed < iterations
    return Timing(seconds * (iterations / done if scaled else 1), done, scaled, wcss(rows, centers))


def run_workload(name: str, peers: list[str], options: argparse.Namespace) -> float | None:
    """Print the workload's rows, and return dkm's lead over its fastest peer."""
    workload = WORKLOADS[name]
    rows = workload.rows(options.scale)
    title = f"{name}: {len(rows):,} x {rows.shape[1]}, k={workload.k}"
    timings: dict[str, Timing] = {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "rows.npy"
        np.save(file, rows)
        del rows
        for library, contestant in {"dkm": DKM, **{peer: PEERS[peer] for peer in peers}}.items():
            arguments = (contestant, file, workload.k, options.iterations, options.repeats)
            timing = timings[library] = in_new_process(race, *arguments)
            scaling = f"scaled from {timing.iterations} iterations" if timing.scaled else ""
            print_row(
                title,
                library,
                f"{timing.seconds:.2f}",
                f"{timing.seconds / timings['dkm'].seconds:.1f}x",
                timing.iterations,
                f"{timing.wcss:.8g}",
                f"{timing.wcss / timings['dkm'].wcss - 1:+.4%}",
                scaling or contestant.caveat,
            )
    return min(timings[peer].seconds for peer in peers) / timings["dkm"].seconds if peers else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lloyd", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--iterations", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=1, help="report the best of this many runs")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the rows to use")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)}: choose from {', '.join(WORKLOADS)}")
    return options


def main() -> None:
    options = parse_arguments()
    peers = installed_peers(options.peers)
    print(f"{options.iterations} Lloyd iterations, float32 in memory. {hardware()}")
    print_header(
        "Workload", "Library", "Seconds", "Over dkm", "Iterations", "WCSS", "Above dkm", "Note"
    )
    leads = {name: run_workload(name, peers, options) for name in options.workloads or WORKLOADS}
    if peers:
        print_header("dkm's lead", *leads, "Geometric mean")
        figures = [*leads.values(), geometric_mean(leads.values())]
        print_row("over the fastest peer", *(f"{lead:.2f}x" for lead in figures))


if __name__ == "__main__":
    main()
