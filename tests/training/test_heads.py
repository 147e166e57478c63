"""The contract of a streaming head, run against each one."""

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from probe_monitor.training.graph import Graph
from probe_monitor.training.heads import HEADS
from probe_monitor.training.heads.base import running_sum

WIDTH = 6


@pytest.fixture(params=HEADS)
def bank(request):
    random = torch.Generator().manual_seed(0)
    head = (
        HEADS[request.param](torch.ones(3, WIDTH, dtype=torch.bool), 64.0, random)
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


def test_a_logit_depends_on_no_later_token(bank):
    features = tokens(90)
    torch.testing.assert_close(alone(bank, features)[:41], alone(bank, features[:41]))


def test_turns_laid_end_to_end_do_not_mix(bank):
    turns = [tokens(count) for count in (1, 70, 33, 5)]
    packed = bank(torch.cat(turns), torch.cat([torch.arange(len(turn)) for turn in turns]))
    torch.testing.assert_close(packed, torch.cat([alone(bank, turn) for turn in turns]))


def test_a_member_is_the_same_outside_its_bank(bank):
    member = bank.only(slice(1, 2), torch.ones(WIDTH, dtype=torch.bool))
    torch.testing.assert_close(alone(member, tokens(20)), alone(bank, tokens(20))[:, 1:2])


@pytest.mark.parametrize(("count", "piece"), [(50, 1), (20_000, 777)])
def test_the_graph_agrees_in_pieces_of_any_size_with_a_state_that_does_not_grow(bank, count, piece):
    session, features, scores = session_of(bank), tokens(count), []
    size = session.get_inputs()[1].shape[1]
    state = np.zeros((1, size), np.float32)
    for part in features.split(piece):
        score, state = session.run(None, {"hidden": part.numpy()[None, :, None], "state": state})
        scores += score[0].tolist()
    assert state.shape == (1, size)
    np.testing.assert_allclose(scores, alone(bank, features).mean(1), atol=1e-4)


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
