"""A vector for each short text, from all-MiniLM-L6-v2. The peers use `load` and `embed` too."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from tokenizers import Padding, Tokenizer, Truncation, set_max_threads

import mapmill as mr

FOLDER = Path(__file__).resolve().parents[1] / "data" / "all-MiniLM-L6-v2"
BATCH_SIZE = 32


def load(threads):
    set_max_threads(threads)
    tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = Padding(), Truncation(256)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(FOLDER / "onnx" / "model.onnx", options)
    return tokenizer.compile(), session


def embed(tokenizer, session, texts):
    encoded = tokenizer.encode_batch(texts)
    ids = np.array([each.ids for each in encoded])
    mask = np.array([each.attention_mask for each in encoded])
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    sums = (session.run(None, feed)[0] * mask[..., None].astype(np.float32)).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


@mr.once
def model():
    return load(int(os.environ["OMP_NUM_THREADS"]))


@mr.batch(size=BATCH_SIZE)
def mapper(source, batch):
    yield None, {"id": batch["id"], "vector": embed(*model(), batch["text"].to_pylist())}
