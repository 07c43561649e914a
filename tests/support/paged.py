"""Sequences that go through a paged KV cache, and the bits that plain attention gives them."""

import numpy as np

import xpu
from tests.support.compare import assert_same
from xpu.kernels.attention import cpu, matrix, portable
from xpu.ops.kv_cache import paged_attention
from xpu.reference.attending import Scoring, Visible, attend, quantize_kv
from xpu.reference.floats import rounded
from xpu.signatures.attention import BLOCK, first_needed_page, page_bytes
from xpu.verification.attention_cases import heads

KV_HEADS = 2
PADDING = None  # in place of a decoding sequence


def tune(monkeypatch, **sizes):
    """Replace fields of the Tile that each planner chooses."""
    for planner in cpu, matrix, portable:
        tile = planner.paged_tile
        monkeypatch.setattr(
            planner, "paged_tile", lambda *a, tile=tile, **k: tile(*a, **k)._replace(**sizes)
        )


class Sequence:
    """`qkv` has all its tokens, of which the first `cached` are in its `pages`."""

    def __init__(self, qkv, pages):
        self.qkv, self.pages, self.cached = qkv, pages, 0


class Pool:
    """Its pages are handed out in no order, and start as NaNs or as noise."""

    def __init__(self, device, head_dim, gqa_ratio, num_pages, seed=0):
        self.device, self.head_dim, self.num_heads = device, head_dim, KV_HEADS * gqa_ratio
        self.random = np.random.default_rng(seed)
        dirt = self.random.integers(0, 256, (num_pages, KV_HEADS, page_bytes(head_dim)), np.uint8)
        dirt[::2] = 255
        self.kv_cache = xpu.asarray(dirt, device=device)
        self.free = self.random.permutation(num_pages).tolist()
        self.num_steps = 0
        self.max_chunk = None  # that each step promises
        self.frequencies = xpu.rope_frequencies(head_dim, 99)

    def sequence(self, length, prefix_of=None):
        """It may share the full pages that another has cached."""
        shape = length, self.num_heads + 2 * KV_HEADS, self.head_dim
        qkv = heads(shape, "float32", int(self.random.integers(1 << 30)))
        qkv[length // 2 :, self.num_heads : -KV_HEADS] *= 4  # The level rises on the way.
        sequence = Sequence(qkv, [])
        if prefix_of:
            sequence.cached = min(prefix_of.cached, length - 1) // BLOCK * BLOCK
            sequence.pages = prefix_of.pages[: sequence.cached // BLOCK]
            qkv[: sequence.cached] = prefix_of.qkv[: sequence.cached]
        while len(sequence.pages) * BLOCK < length:
            sequence.pages.append(self.free.pop())
        return sequence

    def split(self, qkv):
        return qkv[:, : self.num_heads], qkv[:, self.num_heads : -KV_HEADS], qkv[:, -KV_HEADS:]

    def arguments(self, decodes, chunks, spare_tokens=0):
        """`chunks` has pairs of a sequence and its number of new tokens."""
        qkv, positions, tables, cu_seqlens, table_starts = [], [], [1 << 30], [0], []
        nans = np.full((1, self.num_heads + 2 * KV_HEADS, self.head_dim), np.nan, np.float32)
        for sequence, count in [*((each, 1) for each in decodes), *chunks]:
            cu_seqlens.append(cu_seqlens[-1] + count)
            table_starts.append(len(tables))
            if sequence is PADDING:
                qkv += [nans] * count
                positions += [-1] * count
                continue
            qkv.append(sequence.qkv[sequence.cached : sequence.cached + count])
            positions += range(sequence.cached, sequence.cached + count)
            tables += [*sequence.pages, -7]
        qkv = xpu.asarray(np.concatenate([*qkv, *[nans] * spare_tokens]), device=self.device)
        q, k, v = self.split(qkv)
        return {
            "q": q,
            "k": k,
            "v": v,
            "kv_cache": self.kv_cache,
            "positions": np.int32(positions + [0] * spare_tokens),
            "cu_seqlens": np.int32(cu_seqlens),
            "block_tables": np.int32(tables),
            "table_starts": np.int32(table_starts),
            "frequencies": self.frequencies,
            "num_decodes": len(decodes),
        }

    def expected(self, sequence, count):
        """Of the last `count` tokens that it has cached."""
        positions = np.arange(sequence.cached)
        q, k, v = (x.swapaxes(0, 1)[None] for x in self.split(sequence.qkv[: sequence.cached]))
        q = xpu.reference.rope(q[:, :, -count:], positions[-count:], self.frequencies)
        k = xpu.reference.rope(k, positions, self.frequencies)
        return xpu.reference.attention(q, k, v, causal=True)[0].swapaxes(0, 1)

    def attend(self, **arguments):
        return np.asarray(paged_attention(**arguments)[0])

    def step(self, decodes=(), chunks=(), spare_tokens=0, max_seqlen=1 << 17):
        """Run one step, check the result of every real token, and return all."""
        arguments = self.arguments(decodes, chunks, spare_tokens)
        self.num_steps += 1
        options = {"max_seqlen": max_seqlen, "reads_early": self.num_steps % 3 > 0}
        if self.max_chunk:
            options["max_chunk"] = self.max_chunk
        y = self.attend(**arguments, **options)
        start = 0
        for sequence, count in [*((each, 1) for each in decodes), *chunks]:
            if sequence is not PADDING and count:
                sequence.cached += count
                assert_same(y[start : start + count], self.expected(sequence, count))
            start += count
        return y


class LayerPool(Pool):
    """For a layer with `options`: a scale, a window, a soft cap or sinks.

    A step's tables name a page of NaNs in place of each that has left the window. If the pool
    `is_shared`, a second call then only reads the cache, and must give the same bits.
    """

    def __init__(self, device, head_dim, gqa_ratio, num_pages, seed=0, is_shared=False, **options):
        super().__init__(device, head_dim, gqa_ratio, num_pages + 1, seed)
        self.options, self.is_shared = options, is_shared
        self.poisoned = 0
        self.free.remove(self.poisoned)

    def arguments(self, decodes, chunks, spare_tokens=0):
        arguments = super().arguments(decodes, chunks, spare_tokens)
        sequences = [*decodes, *(sequence for sequence, _ in chunks)]
        for sequence, start in zip(sequences, arguments["table_starts"], strict=True):
            if sequence is not PADDING:
                num_freed = first_needed_page(sequence.cached, self.options.get("window"))
                arguments["block_tables"][start : start + num_freed] = self.poisoned
        return arguments | self.options

    def attend(self, **arguments):
        y = super().attend(**arguments)
        if self.is_shared:
            before = np.array(self.kv_cache)
            again = super().attend(**arguments | {"k": None, "v": None})
            is_real = arguments["positions"] >= 0
            is_real[arguments["cu_seqlens"][-1] :] = False
            assert_same(again[is_real], y[is_real])
            assert_same(np.asarray(self.kv_cache), before)
        return y

    def with_rope(self, sequence):
        """The q, k and v that it has cached, with the heads first."""
        positions = np.arange(sequence.cached)
        q, k, v = (x.swapaxes(0, 1) for x in self.split(sequence.qkv[: sequence.cached]))
        q, k = (xpu.reference.rope(x[None], positions, self.frequencies)[0] for x in (q, k))
        return q, k, v

    def expected(self, sequence, count):
        """From the whole sequence at once, with no pages."""
        q, k, v = self.with_rope(sequence)
        end = np.arange(sequence.cached - count, sequence.cached) + 1
        visible = Visible((end - self.options.get("window", 1 << 30)).clip(0), end)
        scoring = Scoring(
            scale=np.float32(self.options.get("scale", 1 / np.sqrt(np.float32(self.head_dim)))),
            softcap=self.options.get("softcap"),
            sinks=self.options.get("sinks"),
            anchor=k[:, :1],
        )
        y = attend(q[:, -count:], quantize_kv(k, v, k[:, :1]), visible, scoring)
        return rounded(y.swapaxes(0, 1), "float32")


def run_mixed_steps(pool, seed, lengths, chunk_sizes):
    """Random steps of decodes, chunks and padding, in which new sequences share prefixes."""
    random = np.random.default_rng(seed)
    running = [pool.sequence(length) for length in lengths]
    for _ in range(7):
        running = [each for each in running if each.cached < len(each.qkv)]
        if running and len(running) < 4:
            longest = max(running, key=lambda each: each.cached)
            running.append(pool.sequence(int(random.integers(2, 260)), prefix_of=longest))
        decodes, chunks = [PADDING] * int(random.integers(2)), [(PADDING, 0)]
        for sequence in running:
            count = int(random.choice([*chunk_sizes, -1, -1, -1]))
            if count < 0:
                decodes.insert(int(random.integers(len(decodes) + 1)), sequence)
            else:
                chunks.append((sequence, min(count, len(sequence.qkv) - sequence.cached)))
        pool.step(decodes, chunks, spare_tokens=int(random.integers(1, 4)))
