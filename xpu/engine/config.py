"""The sizes of a step. None of them changes a bit of any result."""

from __future__ import annotations

from dataclasses import dataclass

from xpu.core.integers import next_power_of_two, round_up, size_class
from xpu.reference.attending import RUN
from xpu.runtime.device import Device

MAX_DRAFT_LENGTH = 15

# A GPU multiplies tiles of so many rows, and a tile that is partly filled takes no less time.
_MIN_TILE_ROWS = 16
_TILE_ROWS = 128
_FEW_ROWS = 8
# Of a tile of decodes. With 8B weights on an H100, a fourth costs as much as 56 earlier rows.
_MIN_USED_ROWS = 24

# A step with no more than these in all is short, and so is one with at most a run in each row.
_SHORT_STEP_TOKENS = 4 * RUN


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    max_num_seqs: int = 1024
    max_num_prefills: int = 256  # sequences that prefill in one step
    max_batch_tokens: int
    # A request is admitted if this many of its future tokens fit, and those of the running ones.
    # With fewer, more requests are preempted and prefilled again. With more, fewer run at once.
    lookahead_tokens: int = 1024
    # Windows and recurrent states are kept for the prefix cache at multiples of so many tokens.
    checkpoint_interval: int = 4096
    overlaps_steps: bool  # whether the host prepares a step while the one before it runs
    pads_to_tiles: bool  # Else padding is kept to an eighth, since every row costs time.

    max_draft_tokens: int = 32  # in a step that has drafts, with the tokens before them. 0 is none.
    # What drafts cost until it is measured, as parts of the time in which a step reads the weights.
    row_cost: float = 0.03  # for each token in a step
    draft_step_cost: float = 0.02  # for having any
    draft_model_cost: float = 0.1  # for a step of the draft model
    measures_steps: bool = True  # Else the steps depend on no clock.

    @classmethod
    def for_device(cls, device: Device) -> EngineConfig:
        if device.shares_host_memory:
            return cls(max_batch_tokens=512, overlaps_steps=False, pads_to_tiles=False)
        return cls(
            # With 33 tiles of rows, 4 columns of tiles fill an H100's 132 multiprocessors.
            max_batch_tokens=33 * _TILE_ROWS,
            overlaps_steps=True,
            pads_to_tiles=True,
            max_draft_tokens=64,
            row_cost=0.005,
            draft_step_cost=0.2,  # The device waits for the host: 0.2 with 8B weights on an H200.
        )

    def padded_decodes(self, count: int, beside_prefill: bool = False) -> int:
        """Steps come in a few shapes, so that each has one program."""
        if not self.pads_to_tiles:
            return count if count <= 2 else size_class(count)
        if count > _TILE_ROWS // 2:
            return round_up(count, _TILE_ROWS // 2)
        if count and beside_prefill:
            return _power_of_four(max(count, _MIN_TILE_ROWS))
        return count and next_power_of_two(count)

    def min_admitted(self, num_running: int) -> int:
        """While more wait, no request starts unless the cache has room for so many.

        One more tile of rows costs as much as dozens of decodes, and a few would not pay for it.
        """
        begins_tile = self.pads_to_tiles and num_running and num_running % _TILE_ROWS == 0
        return _MIN_USED_ROWS if begins_tile else 1

    def padded_prefills(self, count: int) -> int:
        """An empty sequence costs only its row of logits."""
        return _power_of_four(max(count, _MIN_TILE_ROWS if self.pads_to_tiles else 1))

    def padded_tokens(self, count: int) -> int:
        """For all the rows of a step that has a prefill."""
        if not self.pads_to_tiles:
            return size_class(count)
        if count > _TILE_ROWS:
            return round_up(count, _TILE_ROWS)
        return next_power_of_two(max(count, _MIN_TILE_ROWS))

    def padded_draft_seqs(self, count: int) -> int:
        """For a step that checks drafts. Attention splits the work of fewer more finely."""
        return _power_of_four(count)

    def padded_draft_tokens(self, count: int) -> int:
        """For all the rows of a step that checks drafts.

        A CPU's tiles have 2, 4 or 6 rows. On a GPU, 8 rows still get the kernels of a few decodes.
        """
        if count > _FEW_ROWS:
            return self.padded_tokens(count)
        return _FEW_ROWS if self.pads_to_tiles else round_up(count, 2)


def short_seqlen(num_decodes: int) -> int:
    """A step whose decodes are all this short has a program of its own, with smaller launches."""
    return max(_SHORT_STEP_TOKENS // num_decodes, RUN)


def _power_of_four(count: int) -> int:
    """The smallest one that is at least `count`."""
    return 1 << round_up((count - 1).bit_length(), 2)
