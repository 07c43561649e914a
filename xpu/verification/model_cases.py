"""What `xpu verify --model` computes. The texts never change, so that digests can be compared."""

from typing import Any

from xpu.models import Embedder, Reranker
from xpu.models.checkpoint import Checkpoint, Fingerprint
from xpu.models.reranker import has_classifier
from xpu.models.source import locate
from xpu.verification import comparison

QUERY = "When will it rain?"
TEXTS = (
    "Rain is due on Friday.",
    "",
    "The café's naïve PRICE list: 3.50 €, or 2 for 6!",
    "金曜日は雨の予報です。",
    "Завтра будет дождь 🌧",
    "def mean(xs):\n\treturn sum(xs) / len(xs)",
    "A cold front will cross the coast late on Thursday, and bring showers to the hills by dawn. "
    "Rivers are high after a wet month, so the low road may close for a day or two. The ferry "
    "will sail as usual unless the wind passes forty knots. By Sunday the sky should clear, with "
    "frost in the valleys at night and a light breeze from the north.",
)


def kind_of(model: str) -> type[Embedder] | type[Reranker]:
    source = locate(model, None, Embedder._owner)
    config = Checkpoint(source, Fingerprint()).settings("config.json")
    return Reranker if has_classifier(config) else Embedder


def output(model: Embedder | Reranker, texts: Any = TEXTS) -> Any:
    return model.encode(texts) if isinstance(model, Embedder) else model.score(QUERY, texts)


def digest(values: Any) -> str:
    return comparison.digest(values).hex()[:16]
