"""Models with no files, for testing what is built on them."""

import zlib

import numpy as np

from xpu.models import Embedder, Reranker
from xpu.runtime import choice
from xpu.verification.inputs import integers


class Words(Embedder):
    """The sum of a seeded vector for each word. The kept index was made with it, so it stays."""

    _name, _revision, _dim = "words", "r1", 32

    def __init__(self, device="cpu", fingerprint="words 1", prompts=None):
        self._loaded, self.fingerprint = (choice.choose(device, {}, floats=True), None), fingerprint
        self.prompts, self.seen = prompts or {}, []

    @property
    def _prompts(self):
        return self.prompts

    def _encode(self, texts, prompt, advance=None):
        self.seen += [(prompt, text) for text in texts]
        vectors = np.zeros((len(texts), self._dim), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            for word in text.split():
                vector += integers((self._dim,), "int8", zlib.crc32(word.encode()) % 9973)
        return vectors


class Lengths(Reranker):
    """A longer text is a better one."""

    def __init__(self):
        pass

    def score(self, query, texts):
        return np.float32([len(text) for text in texts])
