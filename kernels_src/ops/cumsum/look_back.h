/* What a block has to add, found in the same pass as its own sums.
 *
 * Each block posts its total on a board of zeros, and later its last result. A block starts from
 * the nearest result before it and adds the totals after that one by one. So its bits do not depend
 * on which result it happened to find.
 *
 * A post is a 64-bit word for each 32 bits of the sum, with the kind of post in its upper half, so
 * it needs no fence. Blocks take their numbers from a counter in the board's first word: those
 * that a block waits for are then sure to be running.
 */
enum { EMPTY, TOTAL, RESULT };
enum { POST_WORDS = sizeof(Sum) / 4 };

typedef volatile uint64_t* Posts;
typedef union { Sum sum; uint32_t word[POST_WORDS]; } Words;

XPU_FN void post(Posts posts, int32_t block, uint64_t kind, Sum sum) {
  Words value = {sum};
  UNROLLED for (int w = 0; w < POST_WORDS; w++) posts[block * POST_WORDS + w] = kind << 32 | value.word[w];
}

XPU_FN uint32_t read_post(Posts posts, int32_t block, Sum* sum) {
  Words value = {NOTHING};
  uint32_t kind = RESULT;
  UNROLLED for (int w = 0; w < POST_WORDS; w++) {
    if (block < 0) break;
    uint64_t word = posts[block * POST_WORDS + w];
    kind = w == 0 || kind == word >> 32 ? (uint32_t)(word >> 32) : EMPTY;
    value.word[w] = (uint32_t)word;
  }
  *sum = value.sum;
  return kind;
}

/* Called by one whole lane group. */
XPU_FN Sum look_back(xpu_lane_group g, Posts posts, int32_t block, Sum total) {
  if (g.id == 0) post(posts, block, TOTAL, total);
  Sum term;
  uint32_t results, gaps;
  do { /* until, of the 32 blocks before, one has a result and none after it is empty */
    uint32_t kind = read_post(posts, block - 32 + (int32_t)g.id, &term);
    results = xpu_ballot(g, XPU_ALL_LANES, kind == RESULT);
    gaps = xpu_ballot(g, XPU_ALL_LANES, kind == EMPTY);
  } while (results <= gaps);

  Sum carry = NOTHING;
  if (g.id < xpu_impl_highest(results)) term = NOTHING;
  if (IS_FLOAT) {
    UNROLLED for (int lane = 0; lane < 32; lane++) ADD(carry, LANE(shuffle)(g, XPU_ALL_LANES, lane, term));
  } else {
    carry = LANE(lane_sum)(g, XPU_ALL_LANES, term);
  }
  ADD(total, carry);
  if (g.id == 0) post(posts, block, RESULT, total);
  return carry;
}
