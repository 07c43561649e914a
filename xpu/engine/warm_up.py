"""Steps of every size that needs kernels of its own, so that no request waits for a compiler."""

from collections.abc import Iterator

import numpy as np

from xpu.core.integers import cdiv
from xpu.engine.batch import StepShape
from xpu.engine.config import MAX_DRAFT_LENGTH, EngineConfig
from xpu.engine.draft_model import MAX_CHUNK_TOKENS
from xpu.engine.engine import Engine
from xpu.engine.sampler import SamplingParams
from xpu.engine.sequence import Sequence
from xpu.engine.speculation import MAX_SEQS

_ROW_STEP = 64  # A GPU's tile can change at every multiple of so many rows.


def warm_up(engine: Engine, context_length: int) -> None:
    for sequences in _batches(engine, min(context_length, engine.max_tokens)):
        engine.submit(sequences)
        for sequence in sequences:
            sequence.wait()
    config = engine.config
    checks, guesses = _checking_shapes(config), _draft_model_shapes(config)
    engine.between_steps(lambda core: core.warm_up(checks, guesses))
    engine.reset_counters()


def _checking_shapes(config: EngineConfig) -> list[StepShape]:
    """Each number of rows, in as few sequences as can fill it."""
    shapes = {}
    for count in range(2, config.max_draft_tokens + 1):
        num_seqs = config.padded_draft_seqs(cdiv(count, MAX_DRAFT_LENGTH + 1))
        num_rows = config.padded_draft_tokens(count)
        shapes[num_rows] = StepShape(0, num_seqs, num_rows, 0, has_drafts=True)
    return list(shapes.values())


def _draft_model_shapes(config: EngineConfig) -> list[StepShape]:
    counts = sorted({config.padded_decodes(count) for count in range(1, MAX_SEQS + 1)})
    lengths = [2, 8, 16, 32, 64, 128]
    if config.pads_to_tiles:
        lengths += range(2 * _ROW_STEP, MAX_CHUNK_TOKENS + 1, 2 * _ROW_STEP)
    sizes = sorted({config.padded_tokens(length) for length in lengths})
    decodes = [StepShape(count, 0, count, 0, short) for count in counts for short in (True, False)]
    return decodes + [StepShape(0, config.padded_prefills(1), size, 0) for size in sizes]


def _batches(engine: Engine, max_length: int) -> Iterator[list[Sequence]]:
    config = engine.config
    lengths, counts = [1, 2, 16, 32, 64, 128], [2, 16]
    if config.pads_to_tiles:
        lengths += range(2 * _ROW_STEP, config.max_batch_tokens + 1, 2 * _ROW_STEP)
        counts += [32, *range(_ROW_STEP, engine.max_num_seqs + 1, _ROW_STEP)]

    def sequence(length: int, params: SamplingParams) -> Sequence:
        length = min(length, max_length - 1)
        end = min(length + params.max_tokens, max_length)
        return Sequence(np.zeros(length, np.int32), params, end, cache_salt=b"warm-up %d" % length)

    for length in lengths:
        yield [sequence(length, SamplingParams(max_tokens=2))]
    for count in counts:  # They start in several steps, and have to overlap.
        yield [sequence(2, SamplingParams(max_tokens=6)) for _ in range(count)]
    for length in 2, 17, 33, 65, 129, 193, 257:
        scored = sequence(length, SamplingParams(max_tokens=2, top_logprobs=1))
        scored.cache_salt += b" scored"
        scored.want_scores(of_prompt=True)
        yield [scored]
