"""The one engine behind every front: open a dataset, fit it, describe the clusters, label rows."""

from dkm.engine.applying import (
    Labelled,
    check_nearest,
    describe_with_labels,
    label,
    labeller,
    nearest,
    predict,
    transform,
)
from dkm.engine.describing import describe, sample
from dkm.engine.fitting import fit, given_model, partial_fit, start, with_centers
from dkm.engine.opening import open_dataset, plan, scratch_room
from dkm.kernels.base.jit import on_compile
from dkm.passes.dataset import Dataset
from dkm.passes.labelling import Sink
from dkm.runtime.plan import Plan

__all__ = [
    "Dataset",
    "Labelled",
    "Plan",
    "Sink",
    "check_nearest",
    "describe",
    "describe_with_labels",
    "fit",
    "given_model",
    "label",
    "labeller",
    "nearest",
    "on_compile",
    "open_dataset",
    "partial_fit",
    "plan",
    "predict",
    "sample",
    "scratch_room",
    "start",
    "transform",
    "with_centers",
]
