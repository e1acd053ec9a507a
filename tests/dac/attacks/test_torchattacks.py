import inspect
import re
from pathlib import Path

import pytest
import torch
import torchattacks as ta

from dac import Curriculum, Stop, Threat, schedules
from dac.attacks import as_potency
from tests.helpers import (
    DEVICE,
    Wrapped,
    advance_to_step,
    assert_state_unchanged,
    distance,
    images,
    record_batch_sizes,
    tiny_cnn,
)

CLASSES = sorted(name for name, value in vars(ta).items() if inspect.isclass(value))
QUICK = {
    "CW": {"c": 10, "steps": 12, "lr": 0.05},
    "EADEN": {"initial_const": 1, "binary_search_steps": 2, "max_iterations": 12},
    "EADL1": {"initial_const": 1, "binary_search_steps": 2, "max_iterations": 12},
    "OnePixel": {"steps": 3, "pixels": 3},
    "Pixle": {"restarts": 3, "x_dimensions": (2, 4), "y_dimensions": (2, 4)},
    "SPSA": {"nb_iter": 3, "nb_sample": 8},
    "Square": {"n_queries": 30, "eps": 0.1},
}


def read_documented_classes():
    """The table in the docs: class -> (norm, budget, potency setting, path)."""
    text = (Path(__file__).parents[3] / "docs/attacks.md").read_text(encoding="utf-8")
    pattern = r"^\| ([\w, ]+) \|(.*)\|(.*)\|(.*)\| (native|re-run|refused) \|$"
    return {
        name: tuple(cell.strip(" `") for cell in cells)
        for names, *cells in re.findall(pattern, text, re.MULTILINE)
        for name in names.split(", ")
    }


def build(name, model, **settings):
    if name == "MultiAttack":
        return ta.MultiAttack([ta.PGD(model), ta.CW(model)])
    if name == "LGV":
        return ta.LGV(model, trainloader=[])
    return getattr(ta, name)(model, **QUICK.get(name, {}) | settings)


def full_strength(attack, **options):
    return Curriculum(attack, schedule=schedules.constant(0), **options)


def test_docs_list_every_class():
    assert sorted(read_documented_classes()) == CLASSES


@pytest.mark.parametrize("context", ["plain", "inference mode, bf16, channels last"])
@pytest.mark.parametrize("name", CLASSES)
def test_every_class_works_as_documented_or_is_refused(model, xy, name, context):
    norm, budget, setting, path = read_documented_classes()[name]
    attack, (x, y) = build(name, model), (xy[0][:6], xy[1][:6])
    if path == "refused":
        with pytest.raises(ValueError, match=f"{name} cannot be used: it"):
            Curriculum(attack, 10)
        return

    mixed_precision, settings = context != "plain", dict(vars(attack))
    x = x.to(memory_format=torch.channels_last) if mixed_precision else x
    curriculum = Curriculum(attack, schedule=schedules.inverse_sqrt(2))
    for _ in range(3):
        autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=mixed_precision)
        with assert_state_unchanged(model), torch.inference_mode(mixed_precision), autocast:
            adversarial = curriculum(x, y)
        curriculum.step()
        assert (adversarial.shape, adversarial.dtype) == (x.shape, x.dtype)
        assert not adversarial.requires_grad
        assert 0 <= adversarial.min() <= adversarial.max() <= 1
        assert torch.equal(curriculum.last.unperturbed, distance(adversarial, x) == 0)
        if budget != "none":
            assert distance(adversarial, x, norm).max() <= getattr(attack, budget) + 1e-5

    assert vars(attack) == settings
    assert torch.equal(adversarial, x) == (name == "VANILA")
    assert curriculum.last.levels.tolist() == [getattr(attack, setting, 1)] * 6
    assert path in repr(curriculum)
    assert as_potency(attack).threat.norm == norm


@pytest.mark.parametrize("name", ["PGD", "PGDL2", "BIM", "MIFGSM", "TPGD"])
def test_native_steppers_equal_torchattacks_at_exactly_k_passes(model, xy, name):
    attack = build(name, model, steps=7, eps=0.5 if name == "PGDL2" else 0.05, alpha=0.02)
    with record_batch_sizes(model) as sizes:
        actual_result = advance_to_step(Curriculum(attack, 3, c_max=1), 3)(*xy)
    with record_batch_sizes(model) as reference_sizes:
        reference = attack(*xy)
    assert sizes == reference_sizes == [16] * (7 + (name == "TPGD"))
    # TPGD starts where its gradient is nearly zero, so rounding decides a few signs.
    assert ((actual_result - reference).abs() > 1e-6).float().mean() <= (
        0.005 if name == "TPGD" else 0
    )


@pytest.mark.parametrize("name", ["CW", "EADEN", "EADL1", "APGD", "NIFGSM", "DeepFool", "PIFGSM"])
def test_full_strength_equals_one_direct_call(model, xy, name):
    attack = build(name, Wrapped(model, after=lambda logits: logits + 10))
    curriculum = full_strength(attack)
    actual_result = curriculum(*xy)
    with record_batch_sizes(model) as sizes:
        torch.testing.assert_close(actual_result, attack(*xy).clamp(0, 1))
    assert curriculum.last.passes == sum(sizes)


@pytest.mark.parametrize("steps", [2, 10, 50])
def test_sample_that_needs_full_strength_costs_at_most_twice(model, xy, steps):
    curriculum = Curriculum(ta.NIFGSM(model, steps=steps), 10, c_max=1e-12)
    curriculum(*xy)
    assert steps < curriculum.last.summary()["passes"] <= 2 * steps


def test_only_unfinished_samples_are_rerun(model, xy):
    calls = []

    class RecordingBIM(ta.BIM):
        def forward(self, images, labels):
            calls.append((self.steps, len(images)))
            return super().forward(images, labels)

    probe = Curriculum(ta.BIM(model, 0.1, 0.025, steps=16), 10, c_max=1e9, initial=4)
    probe(*xy)
    halfway = probe.last.scores.quantile(0.5).item()
    curriculum = Curriculum(RecordingBIM(model, 0.1, 0.025, steps=16), 10, c_max=halfway)
    curriculum(*xy)
    levels = curriculum.last.levels
    assert calls == [(k, n) for k in (1, 4, 16) if (n := int((levels >= k).sum()))]
    assert calls[-1] == (16, 8)
    assert "re-run" in repr(curriculum)


def test_subclass_keeps_its_own_behaviour(model, xy):
    class Halved(ta.BIM):
        def forward(self, images, labels):
            return (images + super().forward(images, labels)) / 2

    class AttributeReadingBIM(ta.BIM):
        def forward(self, images, labels):
            classes = self.model[-1].out_features + self.model.extra
            return super().forward(images, (labels + 1) % classes)

    model.extra = 0
    torch.testing.assert_close(
        full_strength(AttributeReadingBIM(model))(*xy), AttributeReadingBIM(model)(*xy)
    )

    torch.testing.assert_close(full_strength(Halved(model))(*xy), Halved(model)(*xy))


def test_direct_subclass_is_read_by_convention(model, xy):
    class Mine(ta.attack.Attack):
        def forward(self, images, labels):
            return ta.PGDL2(self.model, self.eps, steps=self.steps)(images, labels)

    attack = Mine("Mine", model)
    with pytest.raises(ValueError, match="no `steps` or `eps`"):
        Curriculum(attack, 10)
    attack.eps, attack.steps, attack.norm = 0.5, 16, 2
    curriculum = Curriculum(attack, 10)
    assert "Mine(l2, eps=0.5, steps=16), re-run at [1, 4, 16]" in repr(curriculum)
    assert 0.1 < distance(curriculum(*xy), xy[0], "l2").max() <= 0.5 + 1e-6


@pytest.mark.parametrize("name", ["PGD", "RFGSM"])
def test_threat_replaces_the_attacks_ball_on_either_path(model, xy, name):
    adversarial = full_strength(build(name, model, eps=0.01), threat=Threat(0.03))(*xy)
    assert distance(adversarial, xy[0]).max().item() == pytest.approx(0.03, rel=1e-4)


def test_settings_are_read_at_each_call(model, xy):
    curriculum = full_strength(attack := ta.PGD(model))
    attack.eps = 0.01
    assert distance(curriculum(*xy), xy[0]).max().item() == pytest.approx(0.01, rel=1e-4)


def test_failed_attack_is_never_potent(model, xy):
    x, y = xy
    y = torch.cat([y[:12], (y[12:] + 1) % 5])
    curriculum = Curriculum(
        ta.CW(model, c=1e-6, lr=1e-5, steps=9), schedule=schedules.constant(1e9)
    )
    assert torch.equal(curriculum(x, y), x)
    assert curriculum.last.unperturbed.all()
    assert curriculum.last.reasons.tolist() == [Stop.FULL_STRENGTH] * 12 + [Stop.ALREADY_FOOLED] * 4
    assert curriculum.last.levels.tolist() == [9] * 12 + [1] * 4


@pytest.mark.parametrize("name", ["CW", "EADEN", "EADL1"])
def test_negative_logits_are_attacked_as_well(model, xy, name):
    def fooled(shift):
        attack = build(name, Wrapped(model, after=lambda logits: logits + shift))
        return int((model(full_strength(attack)(*xy)).argmax(1) != xy[1]).sum())

    assert fooled(-100) >= fooled(100) - 1 >= 10


def test_cw_moves_black_and_white_pixels(model):
    x = images(8).round()
    y = model(x).argmax(1)
    adversarial = full_strength(ta.CW(model, c=100, lr=0.2))(x, y)
    assert (model(adversarial).argmax(1) != y).all()


def test_ead_works_at_every_level(model, xy):
    for level in range(1, 13):
        curriculum = full_strength(build("EADEN", model, initial_const=10), maximum=level)
        assert (model(curriculum(*xy)).argmax(1) != xy[1]).any()


@pytest.mark.parametrize("threat", [Threat(0.01), Threat(0.05, "l2"), Threat(0.2, "l1")])
def test_minimum_norm_attack_is_projected_into_a_threat(model, xy, threat):
    adversarial = Curriculum(build("CW", model), 10, threat=threat)(*xy)
    assert distance(adversarial, xy[0], threat.norm).max().item() == pytest.approx(
        threat.eps, rel=1e-3
    )


@pytest.mark.parametrize("name", ["PGD", "MIFGSM", "NIFGSM", "CW"])
@pytest.mark.parametrize("mode", ["by_label", "by_function", "least_likely", "random"])
def test_targeted_modes_equal_torchattacks(model, xy, name, mode):
    settings = {"random_start": False} if name == "PGD" else {}
    attack = build(name, Wrapped(model, after=lambda logits: logits + 10), **settings)
    arguments = [lambda x, y: (y + 2) % 5] if mode == "by_function" else []
    getattr(attack, f"set_mode_targeted_{mode}")(*arguments, quiet=True)
    x, y = xy[0], (xy[1] + 1) % 5 if mode == "by_label" else xy[1]
    with assert_state_unchanged(model):
        actual_result = full_strength(attack)(x, y)
    torch.testing.assert_close(actual_result, attack(x, y))
    assert not torch.equal(actual_result, x)


@pytest.mark.parametrize("name", ["BIM", "NIFGSM"])
def test_targeted_attack_is_scored_on_the_targets_loss(model, xy, name):
    attack = build(name, model, eps=0.01, alpha=0.01)
    attack.set_mode_targeted_random(quiet=True)
    curriculum = Curriculum(attack, schedule=schedules.constant(0.1))
    curriculum(*xy)
    assert curriculum.last.scores.max() < 0.1


@pytest.mark.parametrize("name", ["BIM", "NIFGSM", "CW"])
@pytest.mark.parametrize("options", [{"c_max": 0}, {"c_max": 0.05}, {"threat": Threat(0.01)}])
def test_normalised_inputs_are_attacked_and_scored_as_pixels(model, xy, name, options):
    x, y = xy
    statistics = [0.4, 0.5, 0.6], [0.2, 0.25, 0.5]
    mean, std = (x.new_tensor(values).view(3, 1, 1) for values in statistics)
    attack = build(name, Wrapped(model, before=lambda z: z * std + mean))
    attack.set_normalization_used(*statistics)
    normalised, plain = (
        Curriculum(attack, 9, **options),
        Curriculum(build(name, model), 9, **options),
    )
    actual = normalised((x - mean) / std, y) * std + mean
    torch.testing.assert_close(actual, plain(x, y), atol=1e-3, rtol=0)
    assert torch.equal(normalised.last.levels, plain.last.levels)
    assert attack._normalization_applied is True


@pytest.mark.parametrize("name", ["FAB", "JSMA", "APGD", "Square", "DeepFool", "CW"])
def test_two_classes(name):
    model, x = tiny_cnn(classes=2), images(8)
    y = model(x).argmax(1)
    attack = build(name, model, **{"multi_targeted": True} if name == "FAB" else {})
    assert (model(full_strength(attack)(x, y)).argmax(1) != y).any()


def test_unsupported_configurations_are_rejected_with_reason(model):
    live, targeted = ta.PGD(model), ta.FAB(model)
    live.set_model_training_mode(True)
    targeted.set_mode_targeted_by_label(quiet=True)
    for attack, reason in [(live, "frozen"), (targeted, "ranks"), (ta.FAB(model, "L1"), "EADL1")]:
        with pytest.raises(ValueError, match=reason):
            Curriculum(attack, 10)
    with pytest.raises(ValueError, match="neither eps nor finite bounds"):
        Curriculum(ta.CW(model), 10, threat=Threat(None, "l2", bounds=None))(images(2), [0, 1])
    with pytest.raises(ValueError, match="more than 3 classes"):
        Curriculum(ta.APGDT(tiny_cnn(classes=3)), 10)(images(2), [0, 1])
