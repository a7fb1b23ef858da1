"""With `batch_invariant=True`, keys can be divided among blocks only at fixed places: see `triton/invariant.py`.

A tile that blocks share stores a partial result for each such split, and not one for each block. To keep those small,
a slot holds one query row of each key head. A tile takes a slot for each row that it really has, split after split.
Where the slots are too few for that, one block merges each tile's first splits, the prefix, into one result.
"""

from ..problem import NARROW, UNBOUNDED, CacheProblem, Problem
from ..recording import each_call

SPLIT = 512  # keys
WAVES = 4  # of the decode kernel's blocks. Whole splits make their shares uneven, and the later ones fill the gaps.
MOST_PARTIALS = 2**25  # floats, or 128 MB


def fixed_split(problem: Problem | CacheProblem) -> int:
    """A narrow window is never worth sharing, and so needs no second sum."""
    return UNBOUNDED if problem.width <= NARROW else SPLIT


def split_count(problem: CacheProblem, keys: int) -> int:
    """The most splits that so many consecutive keys lie in. A window may start in the middle of one."""
    return -(-keys // SPLIT) + (1 if problem.left < UNBOUNDED else 0)


def slot_count(problem: CacheProblem, keys: int, floats_a_slot: int) -> int:
    """What `schedule.py` needs to share every tile, as far as there is room."""
    rows = problem.q.shape[-3] * problem.group * (1 if problem.packed else problem.batch)
    return each_call(min, rows * split_count(problem, keys), MOST_PARTIALS // floats_a_slot)
