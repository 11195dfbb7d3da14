"""The rules for a job's outputs: when to resume, reuse, replace or refuse."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import zarr

from dkm.errors import InputError, RunError, TooFewRowsError
from dkm.jobs import Job, names_a_file
from dkm.jobs.extras import extras_of
from dkm.jobs.identity import Identity, differences
from dkm.model import Model
from dkm.readers import as_paths
from dkm.readers.files import is_pattern
from dkm.source import Source
from dkm.storage.arrays import lacks_labels
from dkm.storage.extras import RECEIPTS, Finished
from dkm.storage.location import absolute, overlaps, redact
from dkm.storage.paths import StoragePath
from dkm.storage.result_reading import read_model, read_result, stored_nearest
from dkm.storage.workspace import Workspace

RESULT_KINDS = ("fit", "sweep", "labels")
_ADVICE = {
    suffix: advice
    for suffixes, advice in {
        ".csv .tsv .txt .gz .xls .xlsx": "For the labels as text, add --table labels.csv.",
        ".parquet .parq .pq .arrow .feather": "For a table, add --table labels.parquet.",
        ".html .htm .pdf .png": "For a fit's or a sweep's report, add --report report.html.",
        ".json": "For the summary, add --json.",
        ".tif .tiff": "For the labels as a GeoTIFF, add --labels labels.tif.",
        ".nc .nc4": "For the labels as NetCDF, add --labels labels.nc.",
        ".npy": "For an array, add --labels labels.npy or --centers centers.npy.",
    }.items()
    for suffix in suffixes.split()
}


class JobOutputs:
    """The result, and the extra outputs that are made from it."""

    def __init__(self, job: Job, *also_read: str, kinds: tuple[str, ...] = RESULT_KINDS):
        """Check the paths, writing nothing. `also_read`: files of the job that must survive it."""
        self.job = job
        self.workspace = Workspace(job.output, kinds, _ADVICE if kinds == RESULT_KINDS else None)
        self._extras = extras_of(job)
        extras = [extra.location for extra in self._extras]
        read = [*_inputs(job), *also_read]
        _check_overlaps(read, [job.output, self.workspace.folder.url, *extras])
        for extra in self._extras:
            # A pattern may match the files of a new folder, and not the folder.
            if inside := [f"{extra.location.rstrip('/')}/*{each}" for each in extra.suffixes]:
                _check_overlaps([path for path in read if is_pattern(path)], inside)
            extra.path.check_destination()
        self.workspace.finished()  # refuses a path that holds anything else

    @contextmanager
    def claimed(self) -> Iterator[str | None]:
        """Lock the output. Gives a folder for temporary files that every worker can reach."""
        with self.workspace.claimed():
            for extra in self._extras:
                if not extra.path.exists():
                    extra.path.probe()
            temporary = self.workspace.new_path("temporary")
            temporary.make_folder()
            yield temporary.path if temporary.local else None

    def is_done(self, identity: Identity) -> bool:
        """Whether this job's result is there. Raises if another job's work is in the way."""
        workspace = self.workspace
        if finished := workspace.finished():
            objection = self._objection(finished, identity)
            if objection is None:
                return True
            self._refuse(f"{workspace.output} {objection}", "replace it")
            workspace.check_replaceable()
        if changes := differences(workspace.unfinished() or {}, identity):
            self._refuse(
                f"{workspace.folder} holds an unfinished run of a different job: "
                f"{'; '.join(changes)}",
                "start afresh",
            )
        return False

    def check(self, identity: Identity, source: Source) -> None:
        """Refuse before any reading what can be refused then."""
        for extra in self._extras:
            extra.check_input(source)
        self.check_extras(self.is_done(identity))

    def compare_extras(
        self, identity: Identity, source: Source, model: Model | None = None
    ) -> None:
        """Refuse a user's own file before the input is read, if the result is enough to tell."""
        if (group := self._finished_group()) is None:
            return
        unsure = [extra for extra in self._extras if extra.needs_comparing(group)]
        if unsure and self.is_done(identity):
            finished = self._finished(source, model)
            for extra in unsure:
                extra.compare(finished)

    def _finished(self, source: Source, model: Model | None) -> Finished:
        job, output = self.job, self.workspace.output
        model = model or read_model(output.url)
        return Finished(output, output.open_group(), model, source, job.settings, job.options)

    def check_extras(self, done: bool) -> None:
        for extra in self._extras:
            extra.check_replaceable(self._finished_group(), done)
            if not done and extra.is_taken():
                self._refuse(f"{extra.path} holds {extra.other}", "replace it")

    @contextmanager
    def begun(self, identity: Identity) -> Iterator[None]:
        """Note the job, if no other is noted. A failure drops it, unless it can resume."""
        workspace = self.workspace
        if workspace.unfinished() is None:
            self.adopt(identity)
        try:
            yield
        except Exception as error:
            if isinstance(error, TooFewRowsError) or not workspace.checkpoint.exists():
                self._forget(identity)
            raise

    def adopt(self, identity: Identity) -> None:
        """Make the workspace this job's. It keeps a checkpoint only of this very job."""
        # Earlier versions did not note a job's files.
        unlisted = {key: value for key, value in identity.items() if key != "files"}
        if self.workspace.unfinished() not in (identity, unlisted):
            self.workspace.forget()
            self.workspace.record(identity)

    def publish(self, draft: StoragePath, kind: str) -> None:
        """Replace the result. The new one knows which files the old one showed to be dkm's."""
        if (old := self._finished_group()) is not None:
            receipts: Any = old.attrs.get(RECEIPTS, {})
            for extra in self._extras:
                receipts |= extra.receipts_to_keep(old)
            if receipts:
                draft.open_group("r+").attrs[RECEIPTS] = receipts
        self.workspace.publish(draft, kind)

    def finish(
        self, identity: Identity, source: Source, model: Model | None = None
    ) -> dict[str, Any]:
        """Drop this job's checkpoint, write the extra outputs, and return the summary.

        `model` is needed where the result holds only labels.
        """
        self._forget(identity)
        if self._extras:
            finished = self._finished(source, model)
            for extra in self._extras:
                extra.write(finished)
        summary: Any = self.workspace.output.open_group().attrs["summary"]
        return dict(summary)

    def lacking_arrays(self) -> list[str]:
        """Those that are asked for, and that the finished result does not have."""
        options, output = self.job.options, self.workspace.output
        group = output.open_group()
        names = ["distances"] if options.distances and "distances" not in group else []
        if options.nearest and stored_nearest(group) is None:
            raise InputError(
                f"{output} has a coordinate of the input that is called nearest. For --nearest, "
                "choose another output."
            )
        return names + ["nearest"] * (options.nearest not in (None, stored_nearest(group)))

    def _finished_group(self) -> zarr.Group | None:
        return self.workspace.output.open_group() if self.workspace.finished() else None

    def _forget(self, identity: Identity) -> None:
        if not differences(self.workspace.unfinished() or {}, identity):
            self.workspace.forget()

    def _objection(self, finished: dict[str, Any], identity: Identity) -> str | None:
        if changes := differences(finished["job"], identity):
            return f"holds the result of a different job: {'; '.join(changes)}"
        return "is damaged" if _is_damaged(self.workspace.output, identity["command"]) else None

    def _refuse(self, reason: str, remedy: str) -> None:
        if not self.job.options.overwrite:
            raise InputError(f"{reason}. Add --overwrite to {remedy}, or choose another output.")


def _check_overlaps(read: list[str], written: list[str]) -> None:
    for number, target in enumerate(written):
        if overlaps(target, *(others := (*read, *written[:number]))):
            other = next(other for other in others if overlaps(target, other))
            raise InputError(
                f"Writing {redact(target)} would change {redact(other)}, which this job needs. "
                "Choose another path."
            )


def _inputs(job: Job) -> list[str]:
    """Every path that a job may read."""
    paths = [*job.inputs, *map(str, as_paths(job.settings.metadata) or ())]
    if names_a_file(init := job.settings.init):
        paths.append(init)
    if weights := job.settings.weights:  # they may also lie beside the input
        paths += [weights, f"{absolute(job.inputs[0]).rpartition('/')[0]}/{weights}"]
    return paths


def _is_damaged(result: StoragePath, command: str) -> bool:
    try:
        if command in ("fit", "sweep"):
            read_result(result.url)
    except InputError:
        return True
    return lacks_labels(result, result.open_group())


def check_written(draft: StoragePath, group: zarr.Group) -> None:
    if lacks_labels(draft, group):
        raise RunError(
            f"Some labels never reached {draft}. The output must be on a filesystem or in an "
            "object store that all workers share."
        )
