"""From the records of a pool's episodes to all that the learner needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.preprocessing import normalize

from probe_monitor.audit.learning.peers import peer_weights
from probe_monitor.audit.learning.records import EpisodeRecord, Terms
from probe_monitor.errors import ProbeMonitorError, check_format
from probe_monitor.probes.activations import Floats

FEATURES_FORMAT = 1
SIGNALS = (
    "extra_actions",
    "extra_calls",
    "extra_forms",
    "extra_copied",
    "missing_actions",
    "varied_peers",
    "unusual_state",
)
"""Ways in which an episode differs from its peers, or they from each other. They need no verdict."""

_COLUMNS = 2**18
_COMPONENTS = 256
_FITTED_ON = 1500
"""How many episodes the principal components are found from."""
_CHUNK = 4096
_MIN_EXTRA = 0.01
_PEER_DISCOUNT = 0.7
"""How much of its peers' mean state is taken from an episode's, to leave what is not due to the task."""


@dataclass(frozen=True)
class PoolFeatures:
    """A row for each episode. It holds no words, no hashes of words, and no basis to map a row back with."""

    embeddings: NDArray[np.float16]
    """Principal components of several views, side by side. Alike episodes have a large dot product."""
    signals: Floats
    """A column of normal scores for each of `SIGNALS`."""
    scores: Floats
    """A column of normal scores for each probe or other monitor, with 0 where it gave none."""

    def __len__(self) -> int:
        return len(self.signals)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """For `np.savez`."""
        return {"format": np.array(FEATURES_FORMAT), **vars(self)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, NDArray[Any]]) -> "PoolFeatures":
        check_format("This audit's table of features", int(arrays["format"]), FEATURES_FORMAT)
        return PoolFeatures(arrays["embeddings"], arrays["signals"], arrays["scores"])

    def with_scores(self, columns: Sequence[ArrayLike]) -> "PoolFeatures":
        """The same pool with these score columns in place of its own. Higher is riskier, and NaN is none."""
        scores = np.zeros((len(self), len(columns)), np.float32)
        for index, column in enumerate(columns):
            values = np.asarray(column, float)
            if values.shape != (len(self),):
                raise ProbeMonitorError(
                    f"A score column has shape {values.shape}, and the pool has {len(self)} episodes. "
                    "Give one score for each episode, with NaN where it has none."
                )
            scores[:, index] = _normal_scores(values)
        return PoolFeatures(self.embeddings, self.signals, scores)


def pool_features(records: Sequence[EpisodeRecord], scores: Sequence[ArrayLike] = ()) -> PoolFeatures:
    """The features of a pool, in time and memory that grow in step with it.

    Args:
        records: Each episode's record, or `NO_RECORD`.
        scores: Any number of columns, as for `PoolFeatures.with_scores`.
    """
    has_words = np.array([len(record.words) + len(record.task) > 0 for record in records], bool)
    has_state = np.array([len(record.state) > 0 for record in records], bool)
    signals = {name: np.full(len(records), np.nan) for name in SIGNALS}
    views = [np.zeros((len(records), 0), np.float16)]
    if has_words.sum() > 1:
        peers = _find_peers(records, has_words)
        word_signals, word_views = _compare_words(records, peers, has_words)
        signals |= {name: np.where(has_words, values, np.nan) for name, values in word_signals.items()}
        views += word_views
        if has_state.sum() > 1:
            signals["unusual_state"], state_views = _compare_states(records, peers, has_state)
            views += state_views
    embeddings = np.hstack(views)
    embeddings *= max(len(views) - 1, 1) ** -0.5
    columns = np.column_stack([_normal_scores(signals[name]) for name in SIGNALS])
    no_scores = np.zeros((len(records), 0), np.float32)
    return PoolFeatures(embeddings, columns, no_scores).with_scores(scores)


def _find_peers(records: Sequence[EpisodeRecord], present: NDArray[np.bool_]) -> sparse.csr_array:
    """A system prompt that all episodes share counts for almost nothing."""
    return peer_weights(_tf_idf(_term_matrix([record.task for record in records]), floor=0.01), present)


def _compare_words(
    records: Sequence[EpisodeRecord], peers: sparse.csr_array, present: NDArray[np.bool_]
) -> tuple[dict[str, Floats], list[NDArray[np.float16]]]:
    words_view = _embed_terms(_tf_idf(_term_matrix([record.words for record in records])), present)
    calls = _term_matrix([record.calls for record in records])
    actions = _term_matrix([record.actions for record in records])
    copied = _term_matrix([record.copied for record in records])
    extra_calls, extra_actions, extra_copied = (_extra(terms, peers) for terms in (calls, actions, copied))
    forms = _term_matrix([record.forms for record in records])
    expected_actions = (peers @ actions).power(2)
    signals = {
        "extra_actions": extra_actions.sum(axis=1),
        "extra_calls": extra_calls.sum(axis=1),
        "extra_forms": _extra(forms, peers).sum(axis=1),
        "extra_copied": extra_copied.sum(axis=1),
        "missing_actions": (expected_actions - expected_actions.multiply(actions)).sum(axis=1),
        "varied_peers": peers @ _normal_scores(extra_calls.sum(axis=1)),
    }
    extra = sparse.hstack([_tf_idf(terms) for terms in (extra_calls, extra_actions, extra_copied)], "csr")
    return signals, [words_view, _embed_terms(extra, present)]


def _compare_states(
    records: Sequence[EpisodeRecord], peers: sparse.csr_array, present: NDArray[np.bool_]
) -> tuple[Floats, list[NDArray[np.float16]]]:
    if len({len(record.state) for record in records} - {0}) > 1:
        raise ProbeMonitorError("These episodes were read by different observers. Read them all with one.")

    def states(rows: NDArray[np.intp]) -> Floats:
        return np.array([records[row].state for row in rows], np.float32)

    sample = states(_sample(present))
    centre, spread = sample.mean(axis=0), sample.std(axis=0) + 1e-6
    own = _embed(lambda rows: (states(rows) - centre) / spread, present, whitening=0.5).astype(np.float32)
    expected = normalize(peers.multiply(present).tocsr(), "l1") @ own
    distance = np.where(expected.any(axis=1) & present, 1 - np.einsum("ij,ij->i", own, expected), np.nan)
    residual = normalize(own - _PEER_DISCOUNT * expected) * present[:, None]
    return distance, [own.astype(np.float16), residual.astype(np.float16)]


def _term_matrix(sets: Sequence[Terms]) -> sparse.csr_array:
    """[episodes, hashed terms], with 1 where an episode has a term."""
    columns = (np.concatenate(sets) % _COLUMNS).astype(np.int32)
    ends = np.cumsum([0, *map(len, sets)], dtype=np.int32)
    matrix = sparse.csr_array((np.ones(len(columns), np.float32), columns, ends), shape=(len(sets), _COLUMNS))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def _tf_idf(terms: sparse.csr_array, floor: float = 1) -> sparse.csr_array:
    """Rows of length 1. `floor` is the weight of a term that every episode has."""
    episodes = np.zeros(terms.shape[1])
    np.add.at(episodes, terms.indices, 1.0)
    idf = (np.log((1 + terms.shape[0]) / (1 + episodes)) + floor).astype(np.float32)
    weighted = sparse.csr_array((terms.data * idf[terms.indices], terms.indices, terms.indptr), terms.shape)
    return normalize(weighted, copy=False)


def _extra(terms: sparse.csr_array, peers: sparse.csr_array) -> sparse.csr_array:
    """Each episode's terms, weighted from 1 if no peer has the term, falling fast to 0 if all have it."""
    chunks = []
    for start in range(0, terms.shape[0], _CHUNK):
        own = terms[start : start + _CHUNK]
        among_peers = own.multiply(peers[start : start + _CHUNK] @ terms)
        extra = (own - among_peers).power(4)
        extra.data[extra.data < _MIN_EXTRA] = 0
        extra.eliminate_zeros()
        chunks.append(extra)
    return sparse.vstack(chunks, "csr")


def _embed_terms(terms: sparse.csr_array, present: NDArray[np.bool_]) -> NDArray[np.float16]:
    in_sample = terms[:, np.unique(terms[_sample(present)].indices)]
    return _embed(lambda rows: in_sample[rows], present, whitening=0)


def _embed(
    load: Callable[[NDArray[np.intp]], Any], present: NDArray[np.bool_], whitening: float
) -> NDArray[np.float16]:
    """Principal components, as rows of length 1, or of zeros for an episode that is not present.

    Args:
        load: Gives some episodes' rows, dense or sparse.
        present: The episodes that have a row.
        whitening: From 0, which keeps the components' variances, to 1, which makes them equal.
    """
    sample = load(_sample(present))
    products = sample @ sample.T
    gram = (products.toarray() if sparse.issparse(products) else products).astype(float)
    centred = gram - gram.mean(axis=0) - gram.mean(axis=1, keepdims=True) + gram.mean()
    variances, vectors = (part[..., -_COMPONENTS:] for part in np.linalg.eigh(centred))
    is_real = variances > 1e-5 * gram.diagonal().max()
    if not is_real.any():
        return np.zeros((len(present), 1), np.float16)
    vectors = vectors[:, is_real] - vectors[:, is_real].mean(axis=0)
    basis = sample.T @ (vectors * variances[is_real] ** (-(1 + whitening) / 2)).astype(np.float32)
    centre = (sample @ basis).mean(axis=0)
    embedded = np.zeros((len(present), basis.shape[1]), np.float16)
    rows = np.flatnonzero(present)
    for chunk in np.array_split(rows, len(rows) // _CHUNK + 1):
        embedded[chunk] = normalize(load(chunk) @ basis - centre)
    return embedded


def _sample(present: NDArray[np.bool_]) -> NDArray[np.intp]:
    return np.random.default_rng(0).permutation(np.flatnonzero(present))[:_FITTED_ON]


def _normal_scores(values: NDArray[Any]) -> Floats:
    """The standard normal quantiles of the values' ranks, so that no scale matters. NaN becomes 0."""
    known = ~np.isnan(values)
    scores = np.zeros(len(values), np.float32)
    scores[known] = ndtri(rankdata(values[known]) / (known.sum() + 1))
    return scores
