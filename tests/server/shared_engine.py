"""Threads that share an engine, as work for a sanitizer."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tests.families.case import all_cases
from tests.support import decoders
from xpu.engine.config import EngineConfig
from xpu.engine.engine import Engine

FAMILIES = "gpt_oss", "qwen3_5"  # They have windows, experts and recurrent states.


def engine(device):
    cases = {case.name: case for case in all_cases()}
    for name in FAMILIES:
        share_engine(cases[name], device)


def share_engine(case, device):
    """Threads share an engine that drafts, and a prefix. A second engine runs beside it."""
    with tempfile.TemporaryDirectory() as folder:
        model, shape = decoders.load(case.write(Path(folder)), device)
    config = replace(EngineConfig.for_device(device), measures_steps=False, draft_step_cost=0)
    drafting, plain = (
        Engine(model, shape, decoders.CONTEXT, device, None, config, drafts=drafts)
        for drafts in (True, False)
    )

    def call(engine, seed):
        options = {"max_tokens": 12, "temperature": 10.0, "logit_bias": {7: 100.0, 8: 88.0}}
        sequence = decoders.sequence(decoders.ids(66) + [7] * (4 + seed), seed=seed, **options)
        engine.submit([sequence])
        sequence.wait()
        return sequence.token_ids, sequence.logprobs

    with ThreadPoolExecutor(6) as callers:
        outputs = [callers.map(call, [each] * 4, range(4)) for each in (drafting, plain)]
        assert list(outputs[0]) == list(outputs[1])
    assert drafting.stats().accepted_tokens
