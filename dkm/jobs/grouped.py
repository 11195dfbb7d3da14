"""`--grouped`: a folder of Parquet files with the rows by cluster and distance."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from dkm.engine.grouping import write_grouped
from dkm.errors import InputError
from dkm.readers.spill import TemporaryFolder
from dkm.runtime.machines import active_client
from dkm.source import Source
from dkm.storage.extras import Extra, Finished
from dkm.storage.location import absolute, is_url
from dkm.storage.paths import StoragePath
from dkm.storage.row_columns import check_dates, digest_of


class GroupedRows(Extra):
    option = "--grouped"
    other = "the rows of another job"
    suffixes = (".parquet",)

    def __init__(self, location: str) -> None:
        super().__init__(location)
        if self.path.file_format not in ("", ".parquet", ".parq", ".pq"):
            raise InputError(
                f"--grouped is a folder of Parquet files, so it cannot be {self.path}."
            )

    def check_input(self, source: Source) -> None:
        check_dates(source.description, self.path)

    def recipe(self, job: Finished) -> Any:
        source, files = job.source, job.source.description.files
        listed = files and [files.names, files.edges.tolist()]
        return [job.options.per_cluster, digest_of(source.kept, source.shape), listed]

    def fill(self, draft: StoragePath, job: Finished) -> None:
        with _folder_for_runs(draft, job.settings.scratch) as temporary:
            limit = job.options.per_cluster
            write_grouped(job.source, job.model, job.result, job.settings, limit, draft, temporary)


@contextmanager
def _folder_for_runs(draft: StoragePath, scratch: str | None) -> Iterator[StoragePath]:
    """Workers are sure to share only the output's store. One process may use any local disk."""
    if active_client() is None:
        asked = None if not scratch or scratch.lower() == "none" or is_url(scratch) else scratch
        parent = absolute(asked) if asked else draft.path if draft.local else None
        with closing(TemporaryFolder(parent)) as folder:
            yield StoragePath.at(folder.path)
    else:
        (shared := draft / "runs").make_folder()
        yield shared
        shared.remove()
