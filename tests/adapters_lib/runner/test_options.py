import pytest

from adapters_lib.cli import main
from adapters_lib.clip_lora.config import ClipConfig

REQUIRED = {"data": "here", "out": "there"}


def test_flags_override_config_file_and_preset(tmp_path):
    (tmp_path / "a.toml").write_text("preset = 'paper'\nrank = 8\nsteps = 7\neps = '4/255'")
    config = ClipConfig.from_arguments(
        REQUIRED | {"config": tmp_path / "a.toml", "steps": 9}
    ).apply_preset("cpu", False)
    assert (config.steps, config.rank, config.eps, config.batch_size) == (9, 8, 4 / 255, 128)


def test_default_preset_depends_on_device():
    devices = ("cpu", False), ("cpu", True), ("cuda", True)
    fp32_cpu, bf16_cpu, gpu = (ClipConfig(**REQUIRED).apply_preset(*device) for device in devices)
    assert [config.preset for config in (fp32_cpu, bf16_cpu, gpu)] == ["cpu", "cpu", "gpu"]
    assert fp32_cpu.steps < bf16_cpu.steps


@pytest.mark.parametrize("first", [("cpu", False), ("cpu", True), ("cuda", True)])
def test_resume_keeps_the_first_hardware_defaults(first):
    options = ClipConfig(**REQUIRED)
    config = initial = options.apply_preset(*first)
    for device_type, bf16 in [("cuda", True), ("cpu", False), ("cpu", True), ("mps", False)]:
        config = options.apply_stored_preset(config.model_dump(mode="json"), device_type, bf16)
        assert config.precision == ("bf16" if bf16 else "fp32")
        for name in ("preset", "steps", "batch_size"):
            assert getattr(config, name) == getattr(initial, name)


def test_only_the_paper_preset_evaluates_with_pgd20():
    presets = "cpu", "gpu", "paper"
    configs = [ClipConfig(**REQUIRED, preset=name).apply_preset("cpu", False) for name in presets]
    assert [config.suite for config in configs] == ["default", "default", "pgd20"]


def test_config_file_accepts_bom_and_crlf(tmp_path):
    text = "\ufeffprompt = 'un café {}'\r\ndata = 'C:\\new\\train'\r\nbatch-size = 3\r\n"
    (tmp_path / "a.toml").write_bytes(text.encode())
    config = ClipConfig.from_arguments({"out": "run", "config": tmp_path / "a.toml"})
    assert (config.prompt, config.data, config.batch_size) == ("un café {}", r"C:\new\train", 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"stpes = 3", "no option 'stpes'. Did you mean 'steps'"),
        (b"steps = 0", "steps = 0: .*greater than 0"),
        (b"eps = 2/255", "single quotes"),
        (b"lr = nan", "finite"),
        (b'weights = "D:\\new"', "backslash in weights"),
        (b"prompt = 'a dog'", "Put {} where"),
        ("prompt = 'é {}'".encode("cp1252"), "again as UTF-8"),
    ],
)
def test_invalid_config_file_names_the_error(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        ClipConfig.from_arguments(REQUIRED | {"config": tmp_path / "a.toml"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("clip train --stpes 3", "--steps"),
        ("evalute run", "'evaluate'"),
        ("d3 train", "--data"),
        ("train --data d --out o --model m --attack-steps 99999", "dac: attack_steps = '99999'"),
    ],
)
def test_invalid_command_line_names_the_error(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    assert exit_info.value.code
    assert message in f"{exit_info.value.code} {capsys.readouterr().err}"
