"""Real text embeddings: all-MiniLM-L6-v2 on the docstrings of the installed Python code."""

import ast
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, exported to ONNX
DIMENSIONS = 384
MOST_TOKENS = 32
BATCH_TEXTS = 128


def docstring_embeddings(count: int) -> np.ndarray:
    """Unit vectors for `count` distinct docstrings. They are computed once and kept."""
    file = user_cache_path("dkm-benchmarks", ensure_exists=True) / f"minilm-{count}.npy"
    if not file.exists():
        np.save(file, embed(distinct_docstrings(count)))
    return np.load(file)


def distinct_docstrings(count: int) -> list[str]:
    texts: dict[str, None] = {}
    for text in _docstrings():
        texts[" ".join(text.split())[:300]] = None
        if len(texts) == count:
            return list(texts)
    raise SystemExit(f"this Python has only {len(texts)} distinct docstrings: ask for fewer")


def _docstrings() -> Iterator[str]:
    folders = [Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib")]
    for file in (file for folder in folders for file in sorted(folder.rglob("*.py"))):
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read_bytes())
        except (SyntaxError, ValueError):
            continue  # test suites ship broken files on purpose
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                yield ast.get_docstring(node)


def embed(texts: list[str]) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from onnxruntime import InferenceSession
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    lengths = {"padding": Padding(), "truncation": Truncation(max_length=MOST_TOKENS)}
    network = InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    batches = []
    for first in range(0, len(texts), BATCH_TEXTS):
        encoded = tokenizer.encode_batch(texts[first : first + BATCH_TEXTS], **lengths)
        ids = np.array([text.ids for text in encoded], np.int64)
        mask = np.array([text.attention_mask for text in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        batches.append(np.einsum("ntd,nt->nd", network.run(None, inputs)[0], mask))
    pooled = np.concatenate(batches)
    return (pooled / np.linalg.norm(pooled, axis=1)[:, None]).astype(np.float32)
