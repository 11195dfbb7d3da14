"""The lines with which a fit's stages begin, on the command line and in Python."""

from dkm import engine
from dkm.settings import Settings
from dkm.source import Source


def reading(source: Source, settings: Settings) -> str:
    if settings.pca:
        return "Projecting the rows on their principal components."
    return f"Reading {source.n_rows:,} rows."


def clustering(data: engine.Dataset) -> str:
    kind = "principal components" if data.unprojected else "features"
    return f"Clustering {data.n_rows:,} rows of {data.source.n_features:,} {kind}."
