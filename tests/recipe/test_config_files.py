import json
import sys
from pathlib import Path

import pytest
import torch

from paraminit import Config, ConfigError
from paraminit.recipe import sections

SAMPLES = Path(__file__).parent / "samples"
SYNTAXES = ("yaml", "json", "toml")
VERSION_1 = {
    "yaml": Config(
        blocks=("LlamaDecoderLayer",),
        norms=sections.Norms(low_precision=True, fast=True),
        storage=sections.Storage(
            torch.float8_e5m2, torch.bfloat16, "none", ("norm", "lm_head"), ("Embedding",)
        ),
        checkpointing=sections.Checkpointing(
            {"LlamaDecoderLayer": [1], "attention": "first-1"}, "selective"
        ),
        compile=sections.Compile("inductor", "max-autotune", fullgraph=True, dynamic=False),
        sharding=sections.Sharding("fsdp2", 2, torch.bfloat16, torch.float32, False),
        materialize=sections.Materialize(
            ("org/base", "org/adapter"), {"old.weight": "new.weight"}, "init", True, "cpu"
        ),
    ),
    "toml": Config(
        blocks=("model.layers",),
        checkpointing=sections.Checkpointing(budget=80 * 2**30),
        sharding=sections.Sharding(
            "deepspeed",
            deepspeed={
                "train_batch_size": "auto",
                "bf16": {"enabled": True},
                "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e7},
            },
        ),
        materialize=sections.Materialize(("org/base",)),
    ),
    "json": Config(
        storage=sections.Storage(torch.float8_e4m3fn),
        checkpointing=sections.Checkpointing(
            {"LlamaDecoderLayer": [1], "attention": "first-1, last-1"}
        ),
        sharding=sections.Sharding("deepspeed", deepspeed="configs/zero.json"),
    ),
}


def sample(syntax):
    return SAMPLES / f"version-1.{syntax}"


def written(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_version_1_files_keep_their_meaning(syntax):
    assert Config.load(sample(syntax)) == VERSION_1[syntax]


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_file_is_written_back_unchanged(syntax, tmp_path):
    Config.load(sample(syntax)).save(tmp_path / f"copy.{syntax}")
    assert (tmp_path / f"copy.{syntax}").read_text() == sample(syntax).read_text()


@pytest.mark.parametrize("source", SYNTAXES)
@pytest.mark.parametrize("target", SYNTAXES)
def test_every_syntax_holds_every_config(source, target, tmp_path):
    path, loaded = tmp_path / f"copy.{target}", Config.load(sample(source))
    loaded.save(path)
    assert Config.load(path).to_dict() == loaded.to_dict()
    VERSION_1[source].save(path)
    assert Config.load(path) == loaded


@pytest.mark.parametrize("target", [None, {"mlp": None}])
def test_toml_keeps_what_a_null_meant(target, tmp_path):
    config = Config.load({"activation_checkpointing_target": target})
    config.save(tmp_path / "copy.toml")
    assert Config.load(tmp_path / "copy.toml") == config


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_boms_crlf_and_comments_change_nothing(syntax, encoding, tmp_path):
    text = sample(syntax).read_text().replace("\n", ' # "é" // [\r\n')
    assert (
        Config.load(written(tmp_path, f"A.{syntax.upper()}", text.encode(encoding)))
        == (VERSION_1[syntax])
    )


def test_json_comments_and_last_commas_are_dropped_outside_strings(tmp_path):
    text = '/* a\n"b */ {"blocks": ["a//b#c/*,]", /**/ ], // "d\n}'
    assert Config.load(written(tmp_path, "a.json", text)).blocks == ("a//b#c/*,]",)


def test_yaml_anchors_work(tmp_path):
    text = "storage: {compute_dtype: &d bf16}\nsharding: {<<: {replicas: 2}, param_dtype: *d}"
    sharding = Config.load(written(tmp_path, "a.yml", text)).sharding
    assert (sharding.replicas, sharding.param_dtype) == (2, torch.bfloat16)


def test_paths_count_from_the_file_and_survive_a_move(tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    zero = written(tmp_path / "recipes", "zero.json", "{}")
    data = {"sharding": {"deepspeed": "zero.json"}, "materialize": {"weights": ["org/base"]}}
    written(tmp_path / "recipes", "a.json", json.dumps(data))
    monkeypatch.chdir(tmp_path)
    config = Config.load("recipes/a.json")
    assert config.sharding.deepspeed == str(zero.resolve())
    assert config.materialize.weights == ("org/base",)
    config.save("recipes/b.json")
    assert json.loads(Path("recipes/b.json").read_text()) == data
    config.save("elsewhere.json")
    assert Config.load("elsewhere.json") == config


LAUGHS = "a0: &a0 {k: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
)
BAD_FILES = {
    "typo.yaml": ("norms:\n  fsat: true", "norms.fsat: There is no such key. Did you mean 'fast'"),
    "newer.toml": ("version = 2\n[new_step]", "version 2, .* Upgrade paraminit"),
    "tab.yaml": ("norms:\n\tfast: true", "not valid YAML: line 2 column 1"),
    "code.yaml": ("blocks: !!python/name:os.getcwd", "not valid YAML"),
    "two.yaml": ("version: 1\n---\nversion: 1", "not valid YAML: line 2"),
    "cut.json": ('// a\n{"version": 1,\n "norms": ', "not valid JSON.* line 3"),
    "open.json": ('{"version": 1} /* a', "not valid JSON"),
    "bare.toml": ("[sharding]\nengine = ddp", "not valid TOML.* line 2"),
    "twice.yaml": ("norms: {fast: true, fast: false}", "'fast' comes 2 times"),
    "twice.json": ('{"compile": true, "compile": false}', "'compile' comes 2 times"),
    "list.yaml": ("- norms", "a table of sections, not a list"),
    "date.toml": ("blocks = 2020-01-01", "blocks: A config holds plain data, not a date"),
    "latin.yaml": (b"version: 1\nblocks: \xe9", "Line 2 is not UTF-8"),
    "config.ini": ("", "must end in .yaml"),
    **{f"empty.{syntax}": ("# nothing\n", "It is empty") for syntax in SYNTAXES},
    "large.yaml": (" " * 2**20, "larger than 256 KiB"),
    "laughs.yaml": (LAUGHS, "more than 20,000 values"),
    "cycle.yaml": ("blocks: &a [*a]", "levels deep"),
    "deep.yaml": ("[" * 100_000, "(levels deep|nesting depth)"),
    "deep.json": ("[" * 100_000, "levels deep"),
    "deep.toml": ("a = " + "[" * 100_000, "levels deep"),
    "dotted.toml": ("a." * 100_000 + "a = 1", "levels deep"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_name(name, tmp_path):
    content, message = BAD_FILES[name]
    with pytest.raises(ConfigError, match=f"{name}: .*{message}"):
        Config.load(written(tmp_path, name, content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no config file at .*absent\.yaml"):
        Config.load(tmp_path / "absent.yaml")


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(ImportError, match=r"paraminit\[config\]"):
        Config.load(sample("yaml"))
