"""`dkm report`."""

from dkm.cli.request import Request
from dkm.jobs.output import check_report_name
from dkm.report import write_report
from dkm.storage.location import redact
from dkm.storage.place import Place


def run(request: Request) -> None:
    given = request.values
    overwrite = given.get("overwrite", False)
    check_report_name(given["output"])
    Place.at(given["output"]).check_destination()
    write_report(given["result"], given["output"], k=given.get("k"), overwrite=overwrite)
    print(f"Wrote {redact(given['output'])}")
