"""The contract of every registered head, and the further one of a streaming head."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probe_monitor.engine.reader import Reader
from probe_monitor.probes.activations import Activations
from probe_monitor.training.data.prompts import labelled
from probe_monitor.training.data.reading import read_examples
from probe_monitor.training.export import export
from probe_monitor.training.fitting import Recipe, fit_validated
from probe_monitor.training.graph import Graph
from probe_monitor.training.heads import HEADS
from probe_monitor.training.heads.base import running_sum
from probe_monitor.training.heads.streaming import StreamingTrainer

from support.labelled import sentences

WIDTH = 6


@pytest.mark.parametrize("name", HEADS)
def test_every_head_learns_is_causal_and_agrees_with_its_graph(name, tiny_model):
    reader = Reader.open(tiny_model)
    positive = [text + "~" * 20 for text in sentences(30, marked=True)]
    examples = read_examples(reader, labelled(positive, sentences(30, marked=False), None, None), [1])
    fit = fit_validated(Recipe(name, [1]), reader, examples)
    (chosen,) = [trial for trial in fit.trials if trial.chosen]
    assert chosen.head == name and chosen.validation_auroc > 0.9

    probe = export(fit.detector, reader, examples).open()
    assert Recipe.of(probe.card).head == name
    turn = examples[0].turns[0].load([1])
    scores = fit.detector.scores(turn)
    np.testing.assert_allclose(fit.detector.scores(Activations((1,), turn.states[:6])), scores[:5], atol=1e-4)
    stream = probe.stream()
    for token in range(len(turn)):
        probe.advance([stream], [Activations((1,), turn.states[token : token + 2])])
    np.testing.assert_allclose(stream.scores, scores, atol=2e-3)


@pytest.fixture(params=[name for name, trainer in HEADS.items() if isinstance(trainer, StreamingTrainer)])
def head(request):
    random = torch.Generator().manual_seed(0)
    head = (
        HEADS[request.param]
        .design(torch.ones(3, WIDTH, dtype=torch.bool), 64.0, random)
        .requires_grad_(False)
        .eval()
    )
    for parameter in head.parameters():
        parameter.normal_(std=0.5, generator=random)
    return head


def tokens(count):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count))


def alone(head, features):
    return head(features, torch.arange(len(features)))


def session_of(head):
    graph = Graph([0], WIDTH)
    score = graph.mean(head.emit(graph, graph.states([0])))
    return onnxruntime.InferenceSession(graph.finish(score, None).SerializeToString())


def test_a_logit_depends_on_no_later_token(head):
    features = tokens(90)
    torch.testing.assert_close(alone(head, features)[:41], alone(head, features[:41]))


def test_turns_laid_end_to_end_do_not_mix(head):
    turns = [tokens(count) for count in (1, 70, 33, 5)]
    packed = head(torch.cat(turns), torch.cat([torch.arange(len(turn)) for turn in turns]))
    torch.testing.assert_close(packed, torch.cat([alone(head, turn) for turn in turns]))


def test_a_member_is_the_same_on_its_own(head):
    member = head.only(slice(1, 2), torch.ones(WIDTH, dtype=torch.bool))
    torch.testing.assert_close(alone(member, tokens(20)), alone(head, tokens(20))[:, 1:2])


@pytest.mark.parametrize(("count", "piece"), [(50, 1), (20_000, 777)])
def test_the_graph_agrees_in_pieces_of_any_size_with_a_state_that_does_not_grow(head, count, piece):
    session, features, scores = session_of(head), tokens(count), []
    size = session.get_inputs()[1].shape[1]
    state = np.zeros((1, size), np.float32)
    for part in features.split(piece):
        score, state = session.run(None, {"hidden": part.numpy()[None, :, None], "state": state})
        scores += score[0].tolist()
    assert state.shape == (1, size)
    np.testing.assert_allclose(scores, alone(head, features).mean(1), atol=1e-4)


@given(st.lists(st.integers(1, 1200), min_size=1, max_size=5), st.sampled_from([0.5, 0.99, 1.0]))
def test_the_running_sum_is_the_plain_recurrence(lengths, decay):
    position = np.concatenate([np.arange(length) for length in lengths])
    values = np.random.default_rng(0).normal(size=len(position)).astype(np.float32)
    total, expected = 0.0, []
    for at, value in zip(position.tolist(), values.tolist(), strict=True):
        total = value + (decay * total if at else 0.0)
        expected.append(total)
    found = running_sum(torch.from_numpy(values)[:, None], torch.from_numpy(position), decay)
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-3)
