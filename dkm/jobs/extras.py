"""The extra outputs that a job asks for. Each one's libraries load only if it is wanted."""

from typing import Any

import zarr

from dkm.errors import InputError
from dkm.jobs import Job
from dkm.storage.extras import Extra, Finished
from dkm.storage.paths import StoragePath


def extras_of(job: Job) -> list[Extra]:
    """In the order in which they are written."""
    options = job.options
    extras: list[Extra] = []
    if options.centers is not None:
        from dkm.jobs.centers import CentersFile

        extras.append(CentersFile(options.centers))
    if options.labels is not None:
        from dkm.jobs.label_files import labels_at

        extras.append(labels_at(options.labels, job))
    if options.table is not None:
        from dkm.storage.label_table import LabelTable

        extras.append(LabelTable(options.table, job.settings.memory))
    if options.grouped is not None:
        from dkm.jobs.grouped import GroupedRows

        extras.append(GroupedRows(options.grouped))
    if options.report is not None:
        extras.append(Report(options.report))
    return extras


class Report(Extra):
    option = "--report"
    other = "another report"
    recognised_by_result = False

    def __init__(self, location: str) -> None:
        super().__init__(location)
        if self.path.file_format not in ("", ".html", ".htm"):
            raise InputError(
                f"A report is HTML, so {self.path} cannot hold one. Choose another path."
            )

    def recognises(self, result: zarr.Group | None) -> bool:
        from dkm.report import check_destination

        return check_destination(self.location).exists()

    def fill(self, draft: StoragePath, job: Finished) -> None:
        from dkm.report import write_report

        write_report(job.path.url, draft.path)

    def recipe(self, job: Finished) -> Any:
        from dkm.storage.kept_summary import read_kept

        summary = job.result.attrs["summary"]  # the page shows the cost of the run
        return [summary, kept] if (kept := read_kept(job.result)) else summary
