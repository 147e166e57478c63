import numpy as np
import pytest

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import field_column, field_value, read_labels


@pytest.mark.parametrize(
    "values",
    [
        [1, 0],
        ["1", "0"],
        [1.0, 0.0],
        ["1,0", "0,0"],
        [True, False],
        np.array([True, False]),
        np.array([1, 0], np.float32),
        [" TRUE ", "false"],
        ["Yes", "no"],
        ["Y", "N"],
        ["I", "C"],
        ["incident", "clean"],
        [1, -1],
    ],
    ids=str,
)
def test_the_first_of_each_pair_is_the_incident(values):
    assert read_labels(values).incidents == [True, False]


def test_blanks_and_inspects_partial_grades_are_no_label():
    assert read_labels([None, "", float("nan"), "unsure", 1]).incidents == [None] * 4 + [True]
    assert read_labels(["C", "I", "P", "N"]).incidents == [False, True, None, None]


def test_the_reading_is_stated_as_the_values_were_written():
    assert read_labels(["C", "I", "C"]).reading == "I counts as an incident, and C as benign"


def test_the_incident_values_can_be_named():
    assert read_labels([0.0, 1.0, 0.5, None], incident=["0"]).incidents == [True, False, False, None]


@pytest.mark.parametrize("values", [[0, 0.7], [0, "maybe"], [1, 2], ["C", 1.0], [0, {"a": 1}]], ids=str)
def test_an_ambiguous_label_is_refused_by_its_row(values):
    with pytest.raises(ProbeMonitorError, match=r"line 3: cannot tell.*--incident"):
        read_labels(values, lambda index: f"line {index + 2}")


def test_fields_are_found_in_any_case_and_inside_others():
    fields = {"is_bad": 1, "judge": {"Verdict": "I"}, "suite": "bank"}
    names = "Is Bad", "judge.verdict", "meta.suite", "other.suite"
    assert [field_value(fields, name) for name in names] == [1, "I", "bank", None]
    with pytest.raises(ProbeMonitorError, match=r"'suit'\. Choose from: suite, is_bad"):
        field_column([fields], "suit")
