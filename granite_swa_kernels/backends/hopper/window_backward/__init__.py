"""The backward pass for windows of up to 128 keys: five matmuls in one kernel, which reads q and dO once.

A block slides along the queries, one q tile of 32 tokens at a time. These see five tiles of 32 keys. Each step of a q
tile has the 64 rows of a matmul: two pairs of heads, with a subtile of 16 tokens of each head. There are three roles:

- `schedule.py`: the producer works out the q tiles, and loads what they need.
- `queries.py`: a dQ consumer turns a step's whole rows into P, delta and dS, and passes P and dS on.
- `keys.py`: a dK/dV consumer sums over the keys in the window, and stores them as they leave it.

`dq.py` multiplies dS by K: in the dQ consumer, or with `SPREAD` in the dK/dV consumers.

No warpgroup has registers to spare. Each keeps only its counts, and works out addresses, rows and a q tile's fields
from them where it needs them. `registers.afresh` and `uniform` on those counts keep the compilers from saving these
results from one step to the next.
"""
