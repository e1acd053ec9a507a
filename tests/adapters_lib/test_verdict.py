import json
import shutil

import pytest
from scipy.stats import binomtest

import adapters_lib
from adapters_lib.reports.text import format_result
from adapters_lib.reports.verdict import write_verdict


def build_result(base, clean, robust, per_class):
    result = base | {"samples": 200, "confusion": [[0, 0, 90], [1, 2, 7], [2, 2, 103]]}
    for kind, accuracy in {"clean": clean, "robust": robust}.items():
        interval = binomtest(round(200 * accuracy), 200).proportion_ci(method="wilson")
        result |= {f"{kind}_accuracy": accuracy, f"{kind}_interval": [*interval]}
    rows = ({"label_count": 60, "clean_accuracy": a, "robust_accuracy": 0} for a in per_class)
    return result | {"per_class": dict(enumerate(rows))}


@pytest.fixture
def build_run(classifier_run, tmp_path):
    """Return a run that started at 80% clean and 0% robust, with the given end and history."""

    def build(clean, robust, first=frozendict(), **last):
        directory, metrics = (
            shutil.copytree(classifier_run.folder, tmp_path / "run"),
            classifier_run.metrics,
        )
        before = build_result(metrics["evaluation"], 0.8, 0, [0.8, 0.8, 0.8])
        metrics["evaluation"] = build_result(metrics["evaluation"], clean, robust, [0.9, 0.2, 0.7])
        metrics["evaluation"]["before_training"] = before
        record = {"eps": 8 / 255, "accuracy": 0.1, "robust_accuracy": robust}
        (directory / "metrics.json").write_text(json.dumps(metrics))
        (directory / "history.json").write_text(
            json.dumps({"dac": [record | first, record | last]})
        )
        return adapters_lib.Run.open(directory)

    return build


def test_last_lines_and_report_say_what_changed(build_run, tmp_path):
    run = build_run(0.6, 0)
    clean, robust, classes, remedy = lines = format_result(run).splitlines()[-4:]
    assert "from 80.0% to 60.0%, which is beyond" in clean
    assert "eps=8/255) went from 0.0% to 0.0%, which is within" in robust
    assert classes.endswith("green (80% to 20% of 60), red (80% to 70% of 60).")
    assert "only 10% of its attacked training images. Raise --steps" in remedy
    page = adapters_lib.report(run, tmp_path / "a.html").read_text()
    assert all(line in page for line in lines)
    assert page.partition("<tr><th>green")[2].partition("</tr>")[0].endswith(">7")


@pytest.mark.parametrize(("clean", "expected"), [(0.72, "within"), (0.71, "beyond")])
def test_sampling_error_agrees_with_the_two_proportion_test(build_run, clean, expected):
    # The z values against 80% of 200 are 1.87 and 2.09.
    assert expected in write_verdict(build_run(clean, 0.4))[0]


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ({"collapsed": 1}, "collapsed towards one class"),
        ({"eps": 1 / 255}, "training ended below it"),
        ({"accuracy": 0.9, "first": {"robust_accuracy": 0.4}}, "attack became too weak"),
        ({"accuracy": 0.9}, "memorised"),
    ],
)
def test_remedy_follows_the_history(build_run, history, expected):
    assert expected in write_verdict(build_run(0.6, 0.05, **history))[-1]


def test_good_run_gets_no_remedy(build_run):
    assert "remedy" not in " ".join(write_verdict(build_run(0.8, 0.5, accuracy=0.6)))
