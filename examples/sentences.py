"""Real text that needs no download, from Python's own documentation, and its embeddings."""

import ast
import random
import re
import sysconfig
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def sentences(count: int) -> list[str]:
    """Distinct first sentences of the standard library's docstrings, in a fixed random order."""
    found = set()
    library = Path(sysconfig.get_path("stdlib"))
    for pattern in ("*.py", "asyncio/*.py", "email/*.py", "logging/*.py", "tkinter/*.py"):
        for path in library.glob(pattern):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    words = re.split(r"(?<=\.)\s", ast.get_docstring(node) or "")[0].split()
                    found.add(" ".join(words) if 5 <= len(words) <= 30 else "")
    return random.Random(0).sample(sorted(found - {""}), count)


def encoder() -> Any:
    return AutoModel.from_pretrained(ENCODER).eval()


def embed(model: Any, texts: list[str]) -> Any:
    """The mean over each text's tokens, at length 1."""
    tokenizer, means = AutoTokenizer.from_pretrained(ENCODER), []
    for first in range(0, len(texts), 64):
        tokens = tokenizer(texts[first : first + 64], padding=True, return_tensors="pt")
        with torch.inference_mode():
            states = model(**tokens.to(model.device)).last_hidden_state
        means.append((states * tokens.attention_mask[..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(means).float()).cpu()
