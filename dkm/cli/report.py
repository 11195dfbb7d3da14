"""`dkm report`."""

from dkm.cli.request import Request
from dkm.report import write_report
from dkm.storage.location import redact


def run(request: Request) -> None:
    given = request.values
    overwrite = given.get("overwrite", False)
    write_report(given["result"], given["output"], k=given.get("k"), overwrite=overwrite)
    print(f"Wrote {redact(given['output'])}")
