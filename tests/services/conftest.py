"""These tests need more than Python: a server, Slurm, a browser or Snakemake."""

from s3 import s3  # noqa: F401
