"""A copy of workflows/ with a config of the tests' own, as a user would set it up."""

import shutil
from importlib.util import find_spec

import yaml
from shell_tools import REPOSITORY
from skipping import require

RESULTS = {"data.zarr", "sweep.zarr", "fit.zarr", "labels.zarr", "labels.parquet"}
RESULTS |= {"sweep.json", "fit.json", "sweep.html", "fit.html", "logs"}


class Workflow:
    def __init__(self, folder, profile):
        require(find_spec("snakemake"), "needs the workflows extra")
        leave = shutil.ignore_patterns("results", ".snakemake")
        for name in ("workflows", "configs"):
            shutil.copytree(REPOSITORY / name, folder / name, ignore=leave)
        self.folder = folder / "workflows"
        self.config = yaml.safe_load((self.folder / "config.yaml").read_text())
        self.command = ["snakemake", "--profile", f"profiles/{profile}"]
        if profile == "local":
            # The Slurm plugin runs scontrol when it loads, which without a file would ask DNS.
            (folder / "no-slurm.conf").touch()
            self.command[:0] = ["env", f"SLURM_CONF={folder / 'no-slurm.conf'}"]

    def save(self):
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self.config))

    @property
    def results(self):
        return self.folder / self.config["results"]

    def times(self):
        """When each result was last written, by `dataset/name`."""
        paths = [path for path in self.results.glob("*/*") if path.name != "logs"]
        return {f"{path.parent.name}/{path.name}": path.stat().st_mtime_ns for path in paths}

    def changed_since(self, times):
        return {name for name, time in self.times().items() if times.get(name) != time}
