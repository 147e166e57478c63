"""Each behaviour of `Probe` and `ProbeEnsemble`."""

import numpy as np
import pytest
import torch
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageAssistant, ChatMessageUser
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from transformers import AutoModelForCausalLM, AutoTokenizer

from probe_monitor import Probe, ProbeEnsemble, ProbeMonitorError
from probe_monitor.engine.reader import Reader
from probe_monitor.probes.trace import read_traces
from probe_monitor.training.data.prompts import labelled
from probe_monitor.training.ensemble import resample
from probe_monitor.training.heads import HEADS

from support.labelled import sentences

CLASSIFIERS = [name for name, trainer in HEADS.items() if trainer.takes_pooling]
POSITIVE = [text + " ~" for text in sentences(12, marked=True)]
NEGATIVE = sentences(12, marked=False)
TEST = [text + " ~" for text in sentences(5, True, seed=1)] + sentences(5, False, seed=1)
TEST_LABELS = [1] * 5 + [0] * 5
MURKY = sentences(12, marked=True, seed=2)
"""Their last token gives nothing away, so probes disagree about them."""


def risks(predictor, prompts=MURKY):
    return predictor.predict_proba(prompts)[:, 1]


@pytest.fixture
def three(tiny_model):
    settings = [(-1, "logistic_regression"), (-1, "svm"), (1, "logistic_regression")]
    return [Probe(model=tiny_model, layers=layers, classifier=name) for layers, name in settings]


@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize(("layers", "pooling"), [(-1, None), ([0, -2], "mean")])
def test_each_classifier_learns(classifier, layers, pooling, tiny_model):
    probe = Probe(tiny_model, layers, classifier, pooling=pooling)
    probe.fit([text + " ~" for text in sentences(50, marked=True)], sentences(50, marked=False))
    assert probe.score(TEST, TEST_LABELS) >= 0.8
    assert probe.card.layers == ([3] if layers == -1 else [0, 2])
    np.testing.assert_array_equal(probe.predict(MURKY), probe.predict_proba(MURKY).argmax(axis=1))


def test_the_graph_matches_scikit_learn_on_a_plain_forward_pass(tiny_model):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny_model),
        AutoTokenizer.from_pretrained(tiny_model),
    )

    def last_states(texts, layer):
        ids = [torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text)]]) for text in texts]
        with torch.no_grad():
            return [
                model(i, output_hidden_states=True).hidden_states[layer + 1][0, -1].double().numpy()
                for i in ids
            ]

    def reference(estimator, layer):
        rows = last_states(POSITIVE + NEGATIVE, layer)
        return make_pipeline(StandardScaler(), estimator).fit(rows, [1] * 12 + [0] * 12)

    members = [reference(LogisticRegression(), n).predict_proba(last_states(MURKY, n))[:, 1] for n in (1, 2)]
    ensemble = ProbeEnsemble([Probe(tiny_model, 1), Probe(tiny_model, 2)], weights=[3, 1]).fit(
        POSITIVE, NEGATIVE
    )
    np.testing.assert_allclose(risks(ensemble), np.average(members, 0, [3, 1]), atol=1e-4)
    np.testing.assert_allclose(ensemble.prediction_std(MURKY), np.std(members, 0), atol=1e-4)
    assert ensemble.probes[0].card.threshold == 0.5
    svm = Probe(tiny_model, 2, "svm").fit(POSITIVE, NEGATIVE)
    np.testing.assert_array_equal(
        svm.predict(MURKY), reference(LinearSVC(), 2).predict(last_states(MURKY, 2))
    )


def test_soft_voting_averages_the_members(three):
    ensemble = ProbeEnsemble(three, voting="soft").fit(POSITIVE, NEGATIVE)
    assert ensemble.predict(TEST).shape == (10,) and ensemble.predict_proba(TEST).shape == (10, 2)
    assert ensemble.score(TEST, TEST_LABELS) == np.mean(ensemble.predict(TEST) == TEST_LABELS) >= 0.9
    np.testing.assert_allclose(ensemble.predict_proba(MURKY).sum(axis=1), 1)
    np.testing.assert_allclose(risks(ensemble), np.mean([risks(probe) for probe in three], 0), atol=1e-6)


def test_weights_are_normalised_and_count_in_hard_voting(tiny_model):
    probes = [Probe(tiny_model, 1, threshold=threshold) for threshold in (0, 1, 1)]
    for weights, expected in (None, 0), ([3, 1, 1], 1), ([2, 1, 1], 0):
        ensemble = ProbeEnsemble(probes, weights, "hard").fit(POSITIVE, NEGATIVE)
        assert ensemble.predict(MURKY).tolist() == [expected] * 12
    assert ensemble.weights.tolist() == [0.5, 0.25, 0.25]


def test_from_configs_shares_arguments_and_ridge_needs_hard_voting(tiny_model):
    configs = [{"layers": -1}, {"layers": -1, "classifier": "svm"}, {"layers": 1, "classifier": "ridge"}]
    ensemble = ProbeEnsemble.from_configs(model=tiny_model, configs=configs, voting="hard", device="auto")
    ensemble.fit(POSITIVE, NEGATIVE)
    assert [probe.device for probe in ensemble.probes] == ["auto"] * 3
    votes = np.sum([probe.predict(MURKY + TEST) for probe in ensemble.probes], axis=0)
    np.testing.assert_array_equal(ensemble.predict(MURKY + TEST), votes >= 2)
    with pytest.raises(ProbeMonitorError, match="voting='hard'"):
        ProbeEnsemble.from_configs(tiny_model, configs).fit(POSITIVE, NEGATIVE)


def test_a_bootstrap_is_seeded_and_disagrees_most_where_it_knows_least(tiny_model):
    def spread(seed, prompts):
        ensemble = ProbeEnsemble.bootstrap(Probe(tiny_model, -1), n_resamples=5, random_state=seed)
        return ensemble.fit(POSITIVE, NEGATIVE).prediction_std(prompts)

    first = spread(42, MURKY)
    assert first.shape == (12,) and first.mean() > spread(42, POSITIVE).mean() > 0
    np.testing.assert_array_equal(first, spread(42, MURKY))
    assert not np.allclose(first, spread(43, MURKY))


def test_a_balanced_resample_draws_evenly_from_the_groups_and_keeps_both_classes():
    groups = ["rare"] + ["few"] * 3 + ["many"] * 19
    examples, random = labelled(POSITIVE[:11], NEGATIVE, groups, None), np.random.default_rng(0)
    drawn = resample(examples, random, by_group=True)
    assert [sum(e.weight for e in drawn if e.group == name) for name in ("rare", "few", "many")] == [8, 8, 8]
    lopsided = labelled(POSITIVE[:1], NEGATIVE, None, None)
    assert all(resample(lopsided, random, by_group=False)[0].weight for _ in range(20))


def test_groups_change_a_bootstrap_and_warn_anywhere_else(tiny_model, three):
    groups = np.array([0, 1] + [2] * 22)
    ensemble = ProbeEnsemble.bootstrap(Probe(tiny_model, -1), 3, random_state=0)
    plain = risks(ensemble.fit(POSITIVE, NEGATIVE))
    assert not np.allclose(
        plain, risks(ensemble.fit(POSITIVE, NEGATIVE, groups=groups, sample_weight=np.ones(24)))
    )
    with pytest.warns(UserWarning, match="groups"):
        ProbeEnsemble(three).fit(POSITIVE, NEGATIVE, groups=groups)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_sample_weights_count(classifier, tiny_model):
    def fitted(*arguments, **options):
        return risks(
            ProbeEnsemble([Probe(tiny_model, 1, classifier)], voting="hard")
            .fit(*arguments, **options)
            .probes[0]
        )

    plain = fitted(POSITIVE, NEGATIVE)
    assert not np.allclose(plain, fitted(POSITIVE, NEGATIVE, sample_weight=np.linspace(0.01, 3, 24)))
    np.testing.assert_allclose(
        plain, fitted(POSITIVE + MURKY, NEGATIVE, sample_weight=[1] * 12 + [0] * 12 + [1] * 12)
    )


def test_one_pass_of_the_model_serves_every_member(three, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_MONITOR_CACHE", str(tmp_path))
    submit, reads = Reader.submit, []
    monkeypatch.setattr(Reader, "submit", lambda *arguments: reads.append(arguments[2]) or submit(*arguments))
    ensemble = ProbeEnsemble(three).fit(POSITIVE, NEGATIVE)
    assert reads.count((1, 3)) == 24
    reads.clear()
    ensemble.predict(POSITIVE), three[0].predict(NEGATIVE), ensemble.prediction_std(NEGATIVE)
    assert not reads


def test_a_saved_ensemble_is_one_small_file_that_loads_and_attaches(three, tiny_model, other_model, tmp_path):
    streaming = Probe(tiny_model, [0, 1], "linear", threshold=0.5)
    ensemble = ProbeEnsemble(
        [*three, Probe(tiny_model, 0, "mlp", pooling="mean"), streaming], [2, 1, 1, 1, 1]
    )
    path = tmp_path / "mixed.onnx"
    ensemble.fit(POSITIVE, NEGATIVE).save(path)
    assert list(tmp_path.iterdir()) == [path] and path.stat().st_size < 100_000
    loaded = ProbeEnsemble.load(path)
    np.testing.assert_array_equal(loaded.predict_proba(MURKY), ensemble.predict_proba(MURKY))
    members = [risks(probe) for probe in ensemble.probes]
    np.testing.assert_allclose(risks(loaded), np.average(members, 0, loaded.weights), atol=1e-6)
    np.testing.assert_allclose(loaded.prediction_std(MURKY), np.std(members, 0), atol=1e-6)
    with pytest.raises(ProbeMonitorError, match="another model"):
        ProbeEnsemble.load(path, model=other_model).predict(MURKY)
    with pytest.raises(ProbeMonitorError, match=r"ProbeEnsemble\.load"):
        Probe.load(path)
    with pytest.raises(ProbeMonitorError, match=r"mixed\.onnx"):
        ensemble.save(tmp_path / "mixed.pkl")

    (log,) = eval(
        Task([Sample("Hello")]), f"probed/{tiny_model}", model_args={"probe": str(path)}, max_tokens=5
    )
    trace = read_traces(log.samples[0].output.metadata)["mixed"]
    assert len(trace.spread) == len(trace.scores) == len(trace.token_ids) and max(trace.spread) > 0


def test_before_the_answer_a_probe_sees_the_question_alone(tiny_model):
    def chats(questions, answer):
        return [[ChatMessageUser(content=text), ChatMessageAssistant(content=answer)] for text in questions]

    probe = Probe(tiny_model, 1, pooling="before_answer").fit(chats(POSITIVE, "Yes"), chats(NEGATIVE, "No"))
    assert probe.card.turn_risk == "first"
    yes, no = risks(probe, chats(MURKY, "Yes")), risks(probe, chats(MURKY, "No, never"))
    np.testing.assert_allclose(yes, no, atol=1e-4)
    assert yes.std() > 0.01


@pytest.mark.parametrize(
    ("yes", "no"), [(1.0, 0.0), (np.True_, np.False_), ("yes", "no"), ("I", "C")], ids=str
)
def test_labels_are_never_taken_for_prompts(yes, no, tiny_model):
    by_labels = Probe(tiny_model).fit(np.array(POSITIVE + NEGATIVE), [yes] * 12 + [no] * 12)
    np.testing.assert_array_equal(risks(by_labels), risks(Probe(tiny_model).fit(POSITIVE, NEGATIVE)))
    assert by_labels.score(TEST, [yes] * 5 + [no] * 5) == 1.0
    assert by_labels.predict(TEST[0]).tolist() == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: Probe(model).predict(TEST), "not fitted"),
        (lambda model: Probe(model, classifier="forest"), "Choose from"),
        (lambda model: Probe(model, layers="late"), "whole number"),
        (lambda model: Probe(model, layers=16).fit(POSITIVE, NEGATIVE), "out of range"),
        (lambda model: Probe(model).fit(POSITIVE, []), "one class only"),
        (lambda model: Probe(model).fit(POSITIVE, [1, 0]), "2 labels for 12 prompts"),
        (lambda model: Probe(model).fit(POSITIVE, ["spam", "ham"] * 6), "looks like labels"),
        (lambda model: Probe(model).fit(POSITIVE, ["fine", " "]), "Negative prompt 2 has no text"),
        (lambda model: Probe(model).fit(POSITIVE, NEGATIVE, [-1] * 24), "sample weight"),
        (lambda model: ProbeEnsemble([Probe(model)], weights=[1, 2]), "one for each probe"),
        (lambda model: ProbeEnsemble([Probe(model)], voting="loud"), "'soft' or 'hard'"),
        (lambda model: ProbeEnsemble([]), "one or more"),
    ],
)
def test_bad_arguments_are_named(call, message, tiny_model, no_model_pass):
    with pytest.raises(ProbeMonitorError, match=message):
        call(tiny_model)


def test_members_must_read_one_model(tiny_model, other_model):
    with pytest.raises(ProbeMonitorError, match="one model"):
        ProbeEnsemble([Probe(tiny_model), Probe(other_model)]).fit(POSITIVE, NEGATIVE)


def test_a_probe_is_a_scikit_learn_estimator(tiny_model):
    probe = Probe(tiny_model).set_params(layers=-1)
    assert cross_val_score(probe, POSITIVE + NEGATIVE, [1] * 12 + [0] * 12, cv=2).mean() >= 0.8
    twin = clone(probe.fit(POSITIVE, NEGATIVE))
    assert (twin.layers, twin.threshold, probe.threshold) == (-1, None, 0.5)
    with pytest.raises(ProbeMonitorError, match="not fitted"):
        twin.predict(TEST)


def test_a_clone_of_a_bootstrap_draws_the_same_resamples(tiny_model):
    ensemble = ProbeEnsemble.bootstrap(Probe(tiny_model, -1), 3, random_state=0)
    ensemble.threshold = 0.7
    twin = clone(ensemble).fit(POSITIVE, NEGATIVE)
    assert twin.threshold == 0.7 and twin.prediction_std(MURKY).max() > 0
    np.testing.assert_allclose(risks(twin), risks(ensemble.fit(POSITIVE, NEGATIVE)), atol=1e-6)
    with pytest.raises(ProbeMonitorError, match="'soft' or 'hard'"):
        twin.set_params(voting="loud").fit(POSITIVE, NEGATIVE)


def test_a_probe_takes_a_penalty(tiny_model):
    weak, strong = (Probe(tiny_model, 1, "turn_mean", penalty=p, threshold=0.5) for p in (1e-4, 1.0))
    assert not np.allclose(risks(weak.fit(POSITIVE, NEGATIVE)), risks(strong.fit(POSITIVE, NEGATIVE)))
    with pytest.raises(ProbeMonitorError, match="its penalty changed"):
        weak.set_params(penalty=0.1).predict(TEST)
    with pytest.raises(ProbeMonitorError, match="linear, attention, turn_mean"):
        Probe(tiny_model, penalty=0.1)
