"""The backward pass for windows of up to 128 keys: five matmuls in one kernel, which reads q and dO once.

FlashAttention's backward keeps a tile of K and V, loops over the queries and adds dQ with atomics. Under this window,
all the keys of a query fit in shared memory at once. So a block here slides along the queries instead, and holds whole
rows of P. Then delta = rowsum(P * dP) needs no `out`, dQ is complete after one matmul, and only dK and dV accumulate.

The tiles
---------

A *q tile* is 32 queries of one key head. It sees 160 keys: five *kv tiles* of 32, or ten *strips* of 16. The next q
tile shares four of those kv tiles, so the ring buffer of K and V takes one new tile for each q tile. Each half of a
q tile, a *subtile*, sees only nine strips. It sees all of a strip `#`, and the upper or lower triangle of `U` or `L`:

    kv tile            |   0   |   1   |   2   |   3   |   4   |
    strip              | 0   1 | 2   3 | 4   5 | 6   7 | 8   9 |
    first subtile      | U   # | #   # | #   # | #   # | L   . |
    second subtile     | .   U | #   # | #   # | #   # | #   L |
                       EDGE  [----------- MIDDLE ----------] EDGE

So P and dS have 144 columns. `MIDDLE` is strips 1 to 8. `EDGE` is strip 0 in the first subtile's rows, and strip 9 in
the second's. A narrower window, padding or a sequence's start hides more, in a rare branch.

A *step* is the 64 rows of one `wgmma`: two *pairs*, each a subtile of two query heads. A q tile takes the first
subtile of all its heads before the second. A group of 5 takes three steps, with zeros for the missing head:

    step               |      0       |      1       |      2       |
    heads of the pair  | 0, 1 | 2, 3  | 4, - | 0, 1  | 2, 3 | 4, -  |
    subtile            |       first         |        second        |

The warpgroups
--------------

Each arrow is a ring buffer in shared memory with full and empty mbarriers, named as in `shared.Shared`. The registers a
thread are those at head dim 128.

    producer (schedule.py, 32 registers): finds each q tile's sequence, and starts the TMA loads
        | q_tiles: its description, to all      | kv: K, V       | rows: a step's q, dO and LSE, to all
        v                                       v                v
    dQ consumer (queries.py, 128 registers), for each step:
        S = q K^T;  P = exp(S - LSE) --------------- p ---> dV consumer (keys.py, 176):  dV^T += dO^T P
        dP = dO V^T;  delta = rowsum(P * dP)
        dS = P * (dP - delta) ---------------------- ds --> dK consumer (keys.py, 176):  dK^T += q^T dS
        dQ = dS K, stored at once (dq.py)

The dK and dV consumers hold the sums of 144 keys in registers. After the first subtile, strip 0 is complete: it is
stored, and strip 9 takes its registers. After the second, strip 1 is stored, and the others move down by two strips.

At head dim 64, one consumer holds both dK and dV, and two dQ consumers take the steps in turn. The dQ consumer sets the
pace, and two options shorten its loop. With `OVERLAP` it starts the softmax while the last kv tile is being multiplied.
With `SPREAD`, the dK and dV consumers each compute half of dQ's columns in its place.

The blocks
----------

Each block has an equal range of q tiles, and *owns* their dQ and the keys that enter the window at them. The next four
q tiles also see its last keys, so it passes those too, for dK and dV alone. No sum then crosses blocks:

    q tiles of block n        | owned: dQ, dK, dV ..........| dK, dV |
    q tiles of block n + 1                                  | owned: dQ, dK, dV ..........| dK, dV |

Reading the code
----------------

Start at `kernel.py`, then `dq_consumer` and `dkv_consumer`. No warpgroup has registers to spare. Each keeps only its
loop counts, and works out addresses and reads a q tile's fields where it needs them. The functions `uniform`, `here`,
`afresh` and `moved` of `registers` return their argument unchanged, and `zero_from` returns 0. They only keep the
compilers from holding such results in registers, so you may read past them.
"""
