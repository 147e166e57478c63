"""Each episode's peers: the other episodes whose tasks are most like its own."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.preprocessing import normalize

from probe_monitor.probes.activations import Floats

PEERS = 5
_SHARPNESS = 4
"""The power of a peer's similarity that is its weight, so that runs of the very same task count most."""
_BLOCK = 2048
_SKETCH_WIDTH = 1024


def peer_weights(tasks: sparse.csr_array, present: NDArray[np.bool_]) -> sparse.csr_array:
    """[episodes, episodes]: a row holds the weights of an episode's peers, which sum to 1.

    Args:
        tasks: A row of TF-IDF weights for each episode.
        present: The episodes that have peers and can be peers.
    """
    count = len(present)
    if present.sum() < 2:
        return sparse.csr_array((count, count), dtype=np.float32)
    sketches = _sketch(tasks)
    rows, columns, weights = [], [], []
    for block in _blocks(sketches, np.flatnonzero(present)):
        own = sketches[block]
        similarity = own @ own.T
        np.fill_diagonal(similarity, -np.inf)
        peers = min(PEERS, len(block) - 1)
        nearest = np.argpartition(similarity, -peers, axis=1)[:, -peers:]
        rows.append(np.repeat(block, peers))
        columns.append(block[nearest].ravel())
        weights.append(np.take_along_axis(similarity, nearest, axis=1).clip(0.05).ravel() ** _SHARPNESS)
    places = (np.concatenate(rows), np.concatenate(columns))
    return normalize(sparse.csr_array((np.concatenate(weights), places), shape=(count, count)), "l1")


def _sketch(rows: sparse.csr_array) -> Floats:
    """A count sketch: short dense rows with about the same cosines."""
    signs = np.where(rows.indices // _SKETCH_WIDTH % 2, np.float32(1), np.float32(-1))
    folded = (rows.data * signs, rows.indices % _SKETCH_WIDTH, rows.indptr)
    return normalize(sparse.csr_array(folded, shape=(rows.shape[0], _SKETCH_WIDTH)).toarray(), copy=False)


def _blocks(sketches: Floats, members: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """The leaves of a random projection tree. Runs of one task stay together, and the search stays linear."""
    if len(members) <= _BLOCK:
        yield members
        return
    rng = np.random.default_rng(members[0])
    first, second = sketches[rng.choice(members, 2, replace=False)]
    order = np.argsort((sketches @ (first - second))[members], kind="stable")
    for half in np.array_split(members[order], 2):
        yield from _blocks(sketches, half)
