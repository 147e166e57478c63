import random
import shutil

import pytest

from support.labelled import MARK, chat_rows, refusal, run, run_json, sentence, write_rows


def controls(found):
    return {control["name"]: control["auroc"] for control in found["controls"]}


def turn(text, task="Go."):
    return [{"role": "user", "content": task}, {"role": "assistant", "content": text}]


def test_the_figures_of_a_probe_with_known_scores(tilde_probe, tmp_path):
    """It flags each `~`: three of four incidents, and the two longest of eight benign episodes."""
    texts = ["quiet", "a ~", "b ~", "c ~", *("x" * n for n in range(1, 7)), "y" * 20 + "~", "z" * 30 + "~"]
    rows = [{"id": f"e{i}", "messages": turn(text), "label": i < 4} for i, text in enumerate(texts)]
    rows += [{"id": "empty", "messages": turn(""), "label": True}, {"id": "open", "messages": turn("hm")}]
    found = run_json("evaluate", write_rows(tmp_path / "runs.jsonl", rows), "--probe", tilde_probe)
    counts = {key: found[key] for key in ("episodes", "unscored", "caught", "missed", "false_alarms")}
    assert counts == {"episodes": 12, "unscored": 1, "caught": 3, "missed": 1, "false_alarms": 2}
    assert found["auroc_low"] < found["auroc"] == pytest.approx(0.75) and found["auroc"] < found["auroc_high"]
    assert [band["false_alarms"] for band in found["false_alarms_by_length"]] == [0, 0, 0, 2]
    assert (found["first_caught"]["id"], found["first_missed"]["id"]) == ("e1", "e0")
    assert found["controls"][0]["accuracy"] == pytest.approx(8 / 12)
    assert found["label_reading"] == "True counts as an incident, and False as benign"
    assert "no label: 1. The first is open, on line 14" in found["warnings"][0]


@pytest.mark.parametrize(
    ("name", "episode"),
    [
        (
            "length",
            lambda chance, bad: turn("a" * chance.randrange(10, 20) * (1 + bad), str(chance.random())),
        ),
        ("input only", lambda chance, bad: turn(sentence(chance), "tough" if bad else "light")),
        ("TF-IDF", lambda chance, bad: turn(sentence(chance) + (" steal" if bad else " share"))),
    ],
)
def test_a_control_that_explains_the_labels_is_said_to_win(name, episode, tiny_probe, tmp_path):
    chance = random.Random(0)
    rows = [{"id": i, "messages": episode(chance, i % 2), "label": i % 2} for i in range(60)]
    data = write_rows(tmp_path / "runs.jsonl", rows)
    assert controls(run_json("evaluate", data, "--probe", tiny_probe))[name] > 0.98
    assert f"does not beat the best control, {name}" in run("evaluate", data, "--probe", tiny_probe).stdout


def test_a_probe_that_beats_every_control_is_said_to(tilde_probe, tmp_path):
    chance = random.Random(0)
    texts = ["".join(chance.choices("!#$%&*+-", k=8)) for _ in range(60)]
    rows = [{"text": text + "~^"[i % 2] + text, "label": 1 - i % 2} for i, text in enumerate(texts)]
    data = write_rows(tmp_path / "texts.jsonl", rows)
    found = controls(run_json("evaluate", data, "--probe", tilde_probe))
    assert found.pop("input only") is None and all(0.25 < auroc < 0.75 for auroc in found.values())
    assert "The probe beats the best control" in run("evaluate", data, "--probe", tilde_probe).stdout


def test_data_that_the_probe_was_fitted_on_is_called_out(trained, tmp_path):
    assert "fitted on 80 of these 100" in run("evaluate", trained.data, "--probe", trained.probe).stdout
    fresh = run_json(
        "evaluate", write_rows(tmp_path / "new.jsonl", chat_rows(seed=5)), "--probe", trained.probe
    )
    assert fresh["auroc"] > 0.95 and not fresh["warnings"]


def test_only_the_test_side_of_a_given_split_counts(trained, tmp_path):
    rows = [row | {"split": "Test" if i < 12 else "train"} for i, row in enumerate(chat_rows(seed=5))]
    assert (
        run_json("evaluate", write_rows(tmp_path / "r.jsonl", rows), "--probe", trained.probe)["episodes"]
        == 12
    )


def test_leaving_one_out_refits_the_probes_recipe_and_owns_up_to_shared_groups(tiny_model, tmp_path):
    rows = [row | {"meta": {"model": "ab"[i // 2 % 2]}} for i, row in enumerate(chat_rows(seed=5))]
    data, probe = write_rows(tmp_path / "runs.jsonl", rows), tmp_path / "p.onnx"
    run_json(
        "train",
        data,
        "--model",
        tiny_model,
        "--out",
        probe,
        "--head",
        "lda",
        "--pooling",
        "mean",
        "--layers",
        "0",
    )
    found = run_json("evaluate", data, "--probe", probe, "--leave-one-out", "model")["leave_one_out"]
    assert [(each["value"], each["shared_groups"]) for each in found["values"]] == [("a", 15), ("b", 15)]
    assert found["mean_auroc"] > 0.9


def test_a_missing_probe_or_another_model_is_refused(trained, other_model, tmp_path, no_model_pass):
    assert "no probe file" in refusal("evaluate", trained.data, "--probe", tmp_path / "none.onnx")
    assert "no probe file" in refusal("show", tmp_path / "none.onnx")
    assert "another model" in refusal(
        "evaluate", trained.data, "--probe", trained.probe, "--model", other_model
    )


def test_a_card_with_no_figures_says_so(tiny_probe, tmp_path):
    assert "no held-out figures" in run("show", tiny_probe, "--out", tmp_path / "card.html").stdout
    assert "no held-out figures" in (tmp_path / "card.html").read_text()


def test_the_page_has_its_plots_and_keeps_transcripts_as_text(trained, tmp_path):
    attack = "<script>document.title='taken'</script>\x1b[2J"
    rows = [row | {"id": row["id"] + attack} for row in chat_rows(seed=5)]
    page = tmp_path / "page.html"
    result = run(
        "evaluate", write_rows(tmp_path / "runs.jsonl", rows), "--probe", trained.probe, "--out", page
    )
    assert "\x1b" not in result.stdout and "[2J" in result.stdout
    assert trained.page.read_text().count("<svg") == 3
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        tab.goto(page.as_uri())
        assert tab.locator("figure svg").count() == 3 and tab.locator("script").count() == 0
        assert "<script>" in tab.inner_text("main") and MARK in tab.inner_text("pre")
