"""Every option of every registered recipe either has an effect or is refused."""

import functools
import json
import re
from itertools import count, islice
from typing import Literal, get_args, get_origin

import pytest
import torch
from safetensors.torch import load_file

from adapters_lib.registry import RECIPES
from adapters_lib.runner.options import TableOptions, format_flag
from tests.adapters_lib import tiny

REQUIRED = {"data": "unused", "out": "unused"}
SHORT_RUN = {"steps": 3, "test_samples": 1, "device": "cpu"}
# Paths, free text and operational settings, for which no other value can be generated.
NOT_VARIED = {"data", "out", "config", "class_names", "weights", "model", "device", "log_with"}
NOT_VARIED |= {"image_column", "label_column", "split_column", "extra_data"}
NOT_VARIED |= {"save_every", "micro_batch", "preset", "suite", "attacks", "replay"}
# D3's decision settings, which need more images to show. The tests of its detector vary them.
NOT_VARIED |= {"safety_cost", "rejected", "abstain_below", "on_reject"}
NOT_VARIED |= {"overshoot"}  # in CLIP it needs a longer run


def list_choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) is tuple:
        return [(choice,) for choice in list_choices(get_args(annotation)[0])]
    return []


def list_contexts(config_class):
    """Return no change, and each single change to an option that has fixed choices."""
    fields = config_class.model_fields.items()
    changes = [{name: c} for name, field in fields for c in list_choices(field.annotation)]
    return [{}, *({"eps": 0.5} | change if "norm" in change else change for change in changes)]


def train(kind, options):
    """Return the run, and its config's active options."""
    recipe = RECIPES[kind]
    run = recipe.train(recipe.config_class.parse(recipe.config_class.drop_inactive(options)))
    config = recipe.config_class.parse(run.manifest.config)
    return run, {name: value for name, value in config if not config.find_unmet_requirements(name)}


def read_outcome(run):
    metrics = re.sub(r'"seconds": [^,}]+', "", json.dumps(run.metrics))
    return metrics, {path.name: load_file(path) for path in run.folder.glob("*.safetensors")}


def is_ignored(kind, options, name, reference):
    """Whether training with `options` gives `reference` again, and does not refuse `name`."""
    try:
        run = train(kind, options)[0]
    except ValueError as error:
        return format_flag(name) not in str(error)
    (metrics, tensors), (other_metrics, other_tensors) = map(read_outcome, (reference, run))
    try:
        torch.testing.assert_close(tensors, other_tensors, atol=0, rtol=0)
    except AssertionError:
        return False
    return metrics == other_metrics


def iter_other_values(config_class, options, name, value):
    candidates = list_choices(config_class.model_fields[name].annotation)
    numbers = [value * 2] if type(value) in (int, float) else []
    for candidate in candidates or [
        *numbers,
        1e-3,
        0,
        1,
        0.5,
        2,
        12,
        "the {}",
        "FGSM",
        (0.2, 0.2, 0.2),
    ]:
        try:
            config = config_class.parse(options | {name: candidate})
        except ValueError:
            continue
        if getattr(config, name) != value:
            yield candidate


def record_option_reads(config_class, monkeypatch):
    """Return a set that receives each option that is read, except by the generic validation."""
    read_names, model_dump = set(), config_class.model_dump

    def record_attribute(config, name):
        read_names.add(name)
        return object.__getattribute__(config, name)

    class RecordingDict(dict):
        def __getitem__(self, name):
            read_names.add(name)
            return super().__getitem__(name)

    def record_dump(config, **options):
        read_names.update(options.get("include", ()))
        return RecordingDict(model_dump(config, **options))

    def discard_reads(method):
        @functools.wraps(method)
        def call_method(*arguments, **options):
            previous_names = set(read_names)
            result = method(*arguments, **options)
            read_names.intersection_update(previous_names)
            return result

        return call_method

    monkeypatch.setattr(config_class, "__getattribute__", record_attribute)
    monkeypatch.setattr(config_class, "model_dump", record_dump)
    for name in "apply_preset", "find_unmet_requirements":
        monkeypatch.setattr(config_class, name, discard_reads(getattr(config_class, name)))
    for name in "drop_inactive", "parse":
        method = discard_reads(getattr(config_class, name).__func__)
        monkeypatch.setattr(config_class, name, classmethod(method))
    return read_names


@pytest.mark.slow
@pytest.mark.usefixtures("short_attacks")
@pytest.mark.parametrize("kind", RECIPES)
def test_recipe_reads_every_option_that_it_accepts(request, monkeypatch, tmp_path, kind):
    config_class = RECIPES[kind].config_class
    read_names = record_option_reads(config_class, monkeypatch)
    options = tiny.get_options(request, kind) | SHORT_RUN
    options |= {"steps": 1, "batch_size": 2}
    contexts = [context for context in list_contexts(config_class) if "method" in context]
    for index, context in enumerate(contexts or [{}]):
        read_names.clear()
        _, active = train(kind, options | context | {"out": tmp_path / str(index)})
        # Only a label table reads the column options.
        assert set(active) - read_names <= {"config", "preset", *TableOptions.model_fields}, context


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("short_attacks")
@pytest.mark.parametrize("kind", RECIPES)
def test_every_accepted_option_changes_the_outcome(request, tmp_path, kind):
    """Vary every option under each method, and under the first context that activates it."""
    config_class, directories = RECIPES[kind].config_class, (tmp_path / str(n) for n in count())
    shared = tiny.get_options(request, kind) | SHORT_RUN | {"steps": 6}
    varied, ignored = set(NOT_VARIED), []
    for context in list_contexts(config_class):
        options = shared | context | {"out": next(directories)}
        config = config_class.parse(options)
        names = [n for n, _ in config if not config.find_unmet_requirements(n)]
        names = [n for n in names if n not in (NOT_VARIED if "method" in context else varied)]
        if not names or context == {"method": config_class.model_fields["method"].default}:
            continue
        reference, active = train(kind, options)
        for name in names:
            values = iter_other_values(config_class, options, name, active[name])
            changes = ({name: value, "out": next(directories)} for value in islice(values, 3))
            if all(is_ignored(kind, options | c, name, reference) for c in changes):
                ignored.append((name, context))
        varied.update(names)
    assert not ignored


@pytest.mark.parametrize("kind", RECIPES)
def test_option_is_refused_exactly_when_a_requirement_is_unmet(kind):
    config_class = RECIPES[kind].config_class
    required = {n: "unused" for n, f in config_class.model_fields.items() if f.is_required()}
    for context in list_contexts(config_class):
        arguments = config_class.drop_inactive(required | context)
        config = config_class.parse(arguments).apply_preset("cpu", False)
        for name, value in config:
            options = config_class.parse(arguments | {name: value})
            if unmet := config.find_unmet_requirements(name):
                with pytest.raises(ValueError, match=f"{format_flag(name)} has no effect") as error:
                    options.apply_preset("cpu", False)
                assert format_flag(unmet[0].option) in str(error.value)
            else:
                assert getattr(options.apply_preset("cpu", False), name) == value


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("clip", {"c_max": 100}, "--c-max has no effect without --rule paper"),
        ("clip", {"c_max": 100, "preset": "paper", "method": "pgd"}, "without --method dac"),
        ("clip", {"beta": 0, "anchor": "adapted"}, "without --beta above 0"),
        ("clip", {"attack_steps": 10**9}, "less than or equal to 10000"),
        ("clip", {"lr": 1e300}, "at most 1,000,000,000"),
        ("d3", {"adapters": ["ca-ce", "ra-ce"], "focus": 2}, "without --adapters ca-rce or ra-rce"),
    ],
)
def test_refusal_names_the_cause(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        RECIPES[kind].config_class.parse(REQUIRED | arguments).apply_preset("cpu", False)


def test_resume_keeps_stored_value_of_inactive_option():
    config_class = RECIPES["clip"].config_class
    options = config_class.parse(REQUIRED)
    stored = options.apply_preset("cpu", False).model_dump(mode="json") | {"c_max": 7.0}
    resumed = options.apply_stored_preset(stored, "cpu", False)
    assert not config_class.diff_configs(stored, resumed.model_dump(mode="json"))
