"""Whole models, text in and answer out, with the same bits on every device."""

from xpu.models.embedder import Embedder
from xpu.models.generating.generator import Completion, Generator
from xpu.models.indexing.index import Hit, Index
from xpu.models.reranker import Reranker

__all__ = ["Completion", "Embedder", "Generator", "Hit", "Index", "Reranker"]
