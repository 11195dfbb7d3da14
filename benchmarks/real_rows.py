"""Real rows with many features, made from a public model and public photographs, and then kept."""

import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from benchmarks.embeddings import MODEL

PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "coffee", "coins", "rocket", "brick")
LINES_AT_ONCE = 4096


def _cached(name: str, n_rows: int, make: Callable[[int], np.ndarray]) -> np.ndarray:
    file = user_cache_path("dkm-benchmarks", ensure_exists=True) / f"{name}-{n_rows}.npy"
    if not file.exists():
        np.save(file, make(n_rows))
    return np.load(file).astype(np.float32, copy=False)


def tokens(n_rows: int) -> np.ndarray:
    """MiniLM's 384 features for each word piece in its line of English, at unit length."""
    return _cached("tokens", n_rows, _embed_tokens)


def sift(n_rows: int) -> np.ndarray:
    """128 SIFT features at random spots of scikit-image's and scikit-learn's photographs."""
    return _cached("sift", n_rows, _describe_spots)


def _english_lines() -> Iterator[str]:
    for place in ("purelib", "stdlib"):
        for module in Path(sysconfig.get_path(place)).rglob("*.py"):
            for line in module.read_text(errors="ignore").splitlines():
                words = line.strip(' \t#"').split()
                if len(words) > 8 and sum(map(str.isalpha, words)) >= 0.8 * len(words):
                    yield " ".join(words)


def _embed_tokens(n_rows: int) -> np.ndarray:
    import onnxruntime
    import tokenizers
    from huggingface_hub import hf_hub_download

    splitter = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    random, text = np.random.default_rng(0), sorted(set(_english_lines()))
    random.shuffle(text)
    unread, found = iter(text), []
    while sum(map(len, found)) < n_rows:
        if not (lines := list(islice(unread, LINES_AT_ONCE))):
            raise SystemExit("The installed packages hold too little English for so many rows.")
        of_length = defaultdict(list)  # lines of one length need no padding
        for encoded in splitter.encode_batch(lines):
            pieces = list(filter(None, encoded.ids))
            of_length[len(pieces)].append(pieces)
        for ids in map(np.int64, of_length.values()):
            masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            states = model.run(None, {"input_ids": ids, **masks})[0]
            found.append(np.vstack(states[:, 1:-1]))  # without the marks for start and end
    rows = np.vstack(found)
    rows = rows[random.permutation(len(rows))[:n_rows]]
    return rows / np.linalg.norm(rows, axis=1)[:, None]


def _describe_spots(n_rows: int) -> np.ndarray:
    import cv2
    import skimage.data
    import sklearn.datasets

    photographs = [getattr(skimage.data, name)() for name in PHOTOGRAPHS]
    photographs += sklearn.datasets.load_sample_images().images
    random, found = np.random.default_rng(0), []
    for photograph in photographs:
        if photograph.ndim == 3:
            photograph = cv2.cvtColor(photograph, cv2.COLOR_RGB2GRAY)
        least, most = [8, 8, 2, 0], [*np.subtract(photograph.shape[::-1], 8), 5, 360]
        spots = random.uniform(
            least, most, (-(-n_rows // len(photographs)), 4)
        )  # x, y, size, angle
        _, features = cv2.SIFT_create().compute(
            photograph, [cv2.KeyPoint(*s) for s in spots.tolist()]
        )
        found.append(features.astype(np.uint8))
    rows = np.vstack(found)
    return rows[random.permutation(len(rows))[:n_rows]]
