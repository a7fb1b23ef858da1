"""How the window kernels share out their work: one equal range for each block that has an SM.

While another kernel holds some SMs, as NCCL's do, the blocks meant for those start only when others end, and a fixed
share would double the time. So the blocks first count themselves in `arrivals`. Its low half is the number that have
arrived. If that stops short of all, one of them writes the number that share the work into the high half, for good.
Those who come later have nothing to do. No block waits for more than a few polls, and results do not depend on ranges.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .compat import barrier

PATIENCE = gl.constexpr(10)  # polls without an arrival, each a round trip to L2


@gluon.jit
def _count_blocks(arrivals: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """This block's place in the order of arrival, and the number of blocks that share the work."""
    blocks, polls = gl.num_programs(0), 0
    state = gl.atomic_add(arrivals, 1, sem="relaxed") + 1
    place = (state & 0xFFFF) - 1
    while state < blocks:
        # With many SMs missing, the other kernel is more likely about to leave them than to stay.
        sharing = gl.where(4 * state >= 3 * blocks, state, blocks)
        wanted = gl.where(polls < PATIENCE, state, state + (sharing << 16))
        found = gl.atomic_cas(arrivals, state, wanted, sem="relaxed")
        state, polls = gl.where(found == state, wanted, found), gl.where(found == state, polls + 1, 0)
    barrier()  # Triton 3.6 reuses the word that passed `state` to all warps, for `warp_specialize`, without one
    return place, gl.where(state >> 16 == 0, blocks, state >> 16)


@gluon.jit
def share(total: gl.tensor, arrivals: gl.tensor, count_blocks: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """This block's part of `range(total)`. With `count_blocks`, `arrivals` must be zero at launch."""
    place, blocks = gl.program_id(0), gl.num_programs(0)
    if count_blocks != 0:
        place, blocks = _count_blocks(arrivals.to(gl.pointer_type(gl.int32)))
    each, extra = total // blocks, total % blocks
    first, last = gl.minimum(place, blocks), gl.minimum(place + 1, blocks)
    return first * each + gl.minimum(first, extra), last * each + gl.minimum(last, extra)
