"""Time every feature on a seeded draw of shapes, types and row orders, and rank the gaps.

Each case is run by dkm and by every peer that can do it, or is set beside one read of its data.
"""

import argparse
import itertools
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.matrix_cases import (
    APPLYING,
    FITS,
    FRONTS,
    INPUTS,
    OPERATIONS,
    SWEEPS,
    Case,
    draw_cases,
)
from benchmarks.matrix_files import write_input
from benchmarks.matrix_runs import ONE_READ, time_dkm, time_yardstick, yardsticks
from benchmarks.measure import (
    hardware,
    in_new_process,
    machine_rates,
    new_process,
    print_header,
    print_row,
    write_store,
)
from benchmarks.peers import PEERS, installed_peers
from benchmarks.workloads import forgy_start

LONG_SECONDS = 1.0  # a fit that takes its peer longer should be twice as fast
SHORT_SLACK_SECONDS = 0.02  # and a shorter one at most this far behind
LABEL_READS = 1.3
SHARE_OF_PEAK = 0.8
TITLES = ("Case", "Operation", "Front", "Data", "dkm (s)", "Against", "Its (s)", "Lead", "Gap")


@dataclass(frozen=True)
class Result:
    number: int
    case: Case
    seconds: float
    yardstick: str
    its_seconds: float
    least_seconds: float  # of `predict` or `transform`, at the machine's sgemm or memory rate

    @property
    def lead(self) -> float:
        return self.its_seconds / self.seconds

    @property
    def gap(self) -> float | None:
        """dkm's time over its target's: above 1 is a miss. None where there is no target."""
        operation = self.case.operation
        if self.yardstick == ONE_READ:
            return 1 / self.lead / LABEL_READS if operation == "label" else None
        if operation in APPLYING:
            return min(2 / self.lead, SHARE_OF_PEAK * self.seconds / self.least_seconds)
        if self.its_seconds > LONG_SECONDS:
            return 2 / self.lead
        if self.case.front == "python" and operation in (*FITS, *SWEEPS):
            return self.seconds / (self.its_seconds + SHORT_SLACK_SECONDS)
        return None

    def print(self) -> None:
        print_row(
            *_describe(self.number, self.case),
            f"{self.seconds:.3f}",
            self.yardstick,
            f"{self.its_seconds:.3f}",
            f"{1 / self.lead:.1f} reads" if self.yardstick == ONE_READ else f"{self.lead:.2f}x",
            "" if self.gap is None else f"{self.gap:.2f}" + " **miss**" * (self.gap > 1),
        )


def _describe(number: int, case: Case) -> tuple[object, ...]:
    return number, case.operation.replace("|", r"\|"), case.front, case


class Arena:
    """Each library keeps a process of its own, so that its threads stay out of the others' way."""

    def __init__(self, peers: list[str]) -> None:
        self._peers, self._processes = peers, defaultdict(new_process)
        self.sgemm_rate, self.memory_rate = in_new_process(machine_rates)

    def run(self, number: int, case: Case) -> Result:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            _write_inputs(case, folder)
            seconds = self._processes["dkm"].submit(time_dkm, case, folder).result()
            others = {
                each: self._time(each, case, folder) for each in yardsticks(case, self._peers)
            }
        fastest = min(others, key=others.__getitem__)
        return Result(number, case, seconds, fastest, others[fastest], self._least_seconds(case))

    def _time(self, yardstick: str, case: Case, folder: Path) -> float:
        if case.front.startswith("cli"):  # a script starts afresh too
            return in_new_process(time_yardstick, yardstick, case, folder)
        return self._processes[yardstick].submit(time_yardstick, yardstick, case, folder).result()

    def _least_seconds(self, case: Case) -> float:
        values = case.n_rows * case.n_features
        reading = values * np.dtype(case.dtype).itemsize / self.memory_rate
        return max(values * case.k / self.sgemm_rate, reading)


def _write_inputs(case: Case, folder: Path) -> None:
    rows = case.rows()
    start = forgy_start(rows[np.ptp(rows, axis=1) > 0] if case.n_features > 3 else rows, case.k)
    np.save(folder / "start.npy", start.astype(np.float64))
    if case.operation == "gaps":
        rows.flat[:: 10 * case.n_features + 1] = np.nan
    np.save(folder / "rows.npy", rows)
    if case.operation in INPUTS:
        write_input(case, rows, folder)
    elif case.stored:
        write_store(folder / "rows.zarr", [rows], len(rows))


def summarize(results: list[Result]) -> None:
    print("\nWorst first. Gap is dkm's time over its target's.")
    print_header(*TITLES)
    for result in sorted(results, key=lambda result: (-(result.gap or 0), result.lead)):
        result.print()
    gaps = [result.gap for result in results if result.gap is not None]
    print(f"\n{sum(gap > 1 for gap in gaps)} of {len(gaps)} targets missed.")
    long = [r for r in results if r.case.operation == "lloyd" and r.its_seconds > LONG_SECONDS]
    if long:
        lead = geometric_mean(result.lead for result in long)
        print(f"{len(long)} Lloyd fits took a peer over a second: {lead:.2f}x in geometric mean.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matrix", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="another seed draws the matrix afresh")
    add("--cases", type=int, default=26, help="how many to draw; 26 covers every operation")
    add("--only", type=int, nargs="+", metavar="CASE", help="run just these cases of the draw")
    add("--list", action="store_true", help="print the cases without running them")
    add("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    add("--fronts", nargs="+", choices=FRONTS, default=FRONTS)
    add("--peers", nargs="*", choices=list(PEERS), default=[p for p in PEERS if p != "dask-ml"])
    add("--min-work", type=float, default=0, help="per case; 1e10 takes a peer about 0.3 s")
    add("--max-work", type=float, default=5e11)
    add("--embeddings", type=int, default=0, metavar="ROWS", help="of MiniLM, in a fifth of cases")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    arena = Arena(installed_peers(options.peers))
    work = (options.min_work, options.max_work)
    draw = draw_cases(options.seed, options.operations, options.fronts, work, options.embeddings)
    print(f"Seed {options.seed}. {hardware()}")
    print(
        f"sgemm: {arena.sgemm_rate / 5e8:.0f} GFLOP/s. Memory: {arena.memory_rate / 1e9:.0f} GB/s."
    )
    print_header(*TITLES[: 4 if options.list else None])
    results, failures = [], 0
    for number, case in enumerate(itertools.islice(draw, options.cases), 1):
        if options.only and number not in options.only:
            continue
        if options.list:
            print_row(*_describe(number, case))
            continue
        try:
            results.append(arena.run(number, case))
            results[-1].print()
        except Exception as error:  # one broken case should not cost the rest of a long run
            failures += 1
            print_row(*_describe(number, case), f"**failed**: {error!r}", *[""] * 4)
    if results:
        summarize(results)
    if failures:
        raise SystemExit(f"{failures} cases failed")


if __name__ == "__main__":
    main()
