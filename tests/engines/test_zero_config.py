import json

import pytest
import torch

import paraminit
from paraminit.engines.deepspeed.config import read_config

CONFIG = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}, "note": "größe"}
COMMENTED = """\
// for the large run
{
  "bf16": {"enabled": true},  # not fp16
  /* ZeRO */ "zero_optimization": {"stage": 3,},
  note: größe
}
"""


@pytest.mark.parametrize("text", [json.dumps(CONFIG, indent=2, ensure_ascii=False), COMMENTED])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_write_it(tmp_path, text, encoding, newline):
    path = tmp_path / "config.json"
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_config(path).values == read_config(str(path)).values == CONFIG


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "holds no settings"),
        (b"[1]", "holds no settings"),
        (b'{"bf16": {"enabled": true}', "Cannot read"),
        (b'{"a": 1, "a": 2}', "'a' comes 2 times"),
        (b'{"a": "\xff"}', "Cannot read"),
        (b"{ /* never closed", "Cannot read"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "broken.json").write_bytes(text)
    with pytest.raises(ValueError, match=message) as caught:
        read_config(tmp_path / "broken.json")
    assert "broken.json" in str(caught.value)


def precision(bf16=False, fp16=False):
    return {"bf16": {"enabled": bf16}, "fp16": {"enabled": fp16}}


@pytest.mark.parametrize(
    ("config", "given", "dtype"),
    [
        ({}, None, torch.float32),
        (precision(fp16=True), None, torch.float16),
        (precision("true", "auto"), None, torch.bfloat16),
        ({"bfloat16": {"enabled": True}}, torch.bfloat16, torch.bfloat16),
        (precision("auto", "auto"), torch.float16, torch.float16),
        (precision("auto"), torch.float32, torch.float32),
    ],
)
def test_precision(config, given, dtype):
    assert read_config(config).dtype(given) == dtype


@pytest.mark.parametrize(
    ("config", "dtype", "message"),
    [
        ({"zero_optimization": {"stage": "auto"}}, None, 'zero_optimization.stage is "auto"'),
        ({"zero_optimization": {"stage": 4}}, None, "zero_optimization.stage is 4"),
        ({"zero_optimization": {"stage": None}}, None, "zero_optimization.stage is null"),
        ({"zero_optimization": 3}, None, "zero_optimization is 3"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "auto"}}}, None, "device"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, None, "_path"),
        (precision("auto"), None, 'bf16.enabled is "auto"'),
        (precision("maybe"), None, "bf16.enabled is 'maybe'"),
        (precision(True, True), None, "both bf16.enabled and fp16.enabled"),
        (precision(True), torch.float32, "contradicts .* bf16.enabled is true"),
        (precision("auto"), torch.float16, "contradicts .* fp16.enabled is false"),
        ({}, torch.bfloat16, "contradicts .* bf16.enabled is false"),
    ],
)
def test_what_stays_unknown_or_contradicts_names_the_key(config, dtype, message):
    with pytest.raises(ValueError, match=message):
        paraminit.InitContext(dtype=dtype, deepspeed=config)


def test_what_is_no_config(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing\.json"):
        read_config(tmp_path / "missing.json")
    with pytest.raises(TypeError, match="a dict or a path"):
        read_config(True)


def test_only_the_outermost_block_takes_a_config():
    with pytest.raises(ValueError, match="outermost"), paraminit.InitContext():
        with paraminit.InitContext(deepspeed={}):
            pass
