"""A receipt: all that it takes to check an answer. docs/receipts.md defines the format.

Receipts are stored, so nothing about version 1 may change. A new field or option needs a new
version, and version 1 then stands for the value of it that has no effect.
"""

import copy
import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from xpu.models.identity import Identity
from xpu.models.options import RequestOptions
from xpu.text.grammar import llguidance_version

VERSION = 1
GRAMMAR_KINDS = ("json_schema", "regex", "choices", "lark")


class ReceiptOptions(TypedDict):
    """Every option is stated, so that no release's defaults matter."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float
    seed: int
    logit_bias: dict[str, float]  # JSON's keys are strings.
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    top_logprobs: int
    stop: list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    json_schema: object
    regex: object
    choices: object
    lark: object  # the grammar of a forced tool call


class Receipt(TypedDict):
    version: int
    model: str | None  # on the hub
    revision: str | None
    bits: int
    fingerprint: str
    prompt_token_ids: list[int]
    options: ReceiptOptions
    context_length: int | None  # if that ended the output
    llguidance: str | None  # its version, if there was a grammar
    token_ids: list[int]
    text: str
    finish_reason: str
    logprobs_sha256: str


class PendingReceipt(NamedTuple):
    """What a receipt is made from. Few are read, and the fingerprint may take seconds."""

    model: Identity
    options: RequestOptions
    all_token_ids: Sequence[int]  # of the prompt, and then of the output
    logprobs: Sequence[float]
    text: str
    finish_reason: str
    max_length: int  # the most tokens that the prompt and the output could have together

    def finish(self) -> Receipt:
        model, options = self.model, self.options
        prompt_length = len(self.all_token_ids) - len(self.logprobs)
        context_length = None
        is_full = len(self.all_token_ids) == self.max_length
        if is_full and len(self.logprobs) < options.params.max_tokens:
            context_length = self.max_length
        return {
            "version": VERSION,
            "model": model.name,
            "revision": model.revision,
            "bits": model.bits,
            "fingerprint": model.fingerprint.value(),
            "prompt_token_ids": list(self.all_token_ids[:prompt_length]),
            "options": _stated(options),
            "context_length": context_length,
            "llguidance": llguidance_version() if options.grammar_spec else None,
            "token_ids": list(self.all_token_ids[prompt_length:]),
            "text": self.text,
            "finish_reason": self.finish_reason,
            "logprobs_sha256": logprobs_sha256(self.logprobs),
        }


def _stated(options: RequestOptions) -> ReceiptOptions:
    params, spec = options.params, options.grammar_spec
    grammars = {spec.kind: copy.deepcopy(spec.value)} if spec else {}
    return {
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_k": params.top_k,
        "top_p": params.top_p,
        "min_p": params.min_p,
        "seed": params.seed,
        "logit_bias": {str(token_id): bias for token_id, bias in params.logit_bias.items()},
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repetition_penalty": params.repetition_penalty,
        "top_logprobs": params.top_logprobs,
        "stop": list(options.stop),
        "stop_token_ids": list(params.stop_token_ids),
        "ignore_eos": params.ignore_eos,
        "json_schema": grammars.get("json_schema"),
        "regex": grammars.get("regex"),
        "choices": grammars.get("choices"),
        "lark": grammars.get("lark"),
    }


def logprobs_sha256(logprobs: Sequence[float]) -> str:
    """Of their float32 bits, little-endian and end to end."""
    return hashlib.sha256(struct.pack(f"<{len(logprobs)}f", *logprobs)).hexdigest()
