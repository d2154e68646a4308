"""The steps of `paraminit convert`: open the source, account for its tensors, and write them.

Only headers and a few values are read until the last step, which streams every tensor through
`save`'s transaction. So an error at any point leaves the target folder as it was.
"""

import contextlib
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from paraminit import tape
from paraminit.context.context import InitContext
from paraminit.converting import accounting, adapters, bases, configs, homes, models
from paraminit.converting.companions import (
    GENERATION_CONFIG,
    PATTERNS,
    PROCESSOR,
    Companions,
    added_token_ids,
)
from paraminit.converting.filling import Filled, fill, find_prefix, under
from paraminit.converting.merging import Merge
from paraminit.converting.output_folder import OutputFolder
from paraminit.converting.publishing import published
from paraminit.converting.report import ConversionReport, listed
from paraminit.converting.sources import Opened, Rules, Tensors, open_source, usual_dtype
from paraminit.errors import WeightsError
from paraminit.loading.conversions import is_pretrained
from paraminit.saving.casting import cast
from paraminit.saving.contents import ADAPTER, Contents, StateDict, contents_of
from paraminit.saving.stand_in import StandIn
from paraminit.saving.writer import write_folder
from paraminit.weights.checkpoint import load_error
from paraminit.weights.folders import ADAPTER_CONFIG, ADAPTER_NAMES, CONFIG, MODEL_NAMES, read_json
from paraminit.weights.four_bit import FourBit
from paraminit.weights.missing_ranks import STATE_THE_SIZE

_MAX_SHARD_SIZE = "5GB"


@dataclass(frozen=True, kw_only=True)
class ConvertOptions:
    """The command's flags. `model` is a folder, a config file, a Hub id or a function."""

    model: str | models.Build | None = None
    adapter: str | None = None
    dtype: torch.dtype | None = None
    rename: Rules = field(default_factory=dict)
    trust_remote_code: bool = False


def convert(source: str, folder: str, options: ConvertOptions) -> ConversionReport:
    """Convert `source` into `folder`. On an error, the folder is left as it was."""
    if not source or options.model == "" or options.adapter == "":
        raise ValueError("SOURCE, --model and --adapter must not be empty.")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        conversion = _Conversion(source, options, Path(scratch))
        stem, state = conversion.account()
        conversion.write(stem, state, folder)
    return conversion.report


class _Conversion:
    """The state of one conversion. Call `account`, and then `write`."""

    def __init__(self, source: str, options: ConvertOptions, scratch: Path) -> None:
        """Open the checkpoints, and find their companion files."""
        self.report = ConversionReport()
        self._options, self._companions = options, Companions(self.report)
        self._edited: dict[str, configs.Json] = {}
        self._source = self._open(source)
        self._home = _home_of(self._source)
        self._add_companions(scratch)
        has_config = ADAPTER_CONFIG in self._companions.paths
        self._is_adapter = adapters.is_adapter(self._source, has_config)
        if self._source.adapter_beside and options.adapter is None:
            raise load_error(
                source,
                f"it holds both a model and the adapter {self._source.adapter_beside.name}. Name "
                f"the file that you mean, or merge them with --adapter {source}.",
            )
        if self._is_adapter and options.adapter is not None:
            raise load_error(source, "it is an adapter. With --adapter, SOURCE is the base model.")
        used = set(self._source.rules_used)
        self._adapter = (
            None if options.adapter is None else self._open_adapter(options.adapter, used)
        )
        if idle := [getattr(old, "pattern", old) for old in options.rename if old not in used]:
            raise ValueError(
                f"--rename finds no {idle[0]} among the names {listed(self._source.tensors)}."
            )

    def account(self) -> tuple[str, StateDict]:
        """Return the stem of the weights file and the tensors to write, and edit the configs."""
        paths, source = self._companions.paths, self._source
        if self._is_adapter:
            if ADAPTER_CONFIG not in paths:
                raise adapters.no_config(source.label)
            paths.pop(CONFIG, None)  # transformers would look for the base model's weights here
            config = self._edited[ADAPTER_CONFIG] = read_json(paths[ADAPTER_CONFIG])
            self._check_is_whole("Merge it into its base model, with --adapter.")
            base, is_trusted = self._base_of_run(config), self._options.trust_remote_code
            tensors, of_base = adapters.split(source, config | {"base_model_name_or_path": base})
            changed = bases.not_in_base(source, of_base, base, is_trusted, self.report)
            self.report.add(
                "Left out, as the base model's", (k for k in of_base if k not in changed)
            )
            return ADAPTER, self._cast(tensors | changed)

        paths.pop(ADAPTER_CONFIG, None)
        if CONFIG in paths:
            self._edited[CONFIG] = configs.without_quantization(read_json(paths[CONFIG]))
        try:
            state = self._through_model(self._builder())
        except models.UnknownModel as cause:
            state = self._unchecked(cause)
        if CONFIG in self._edited:
            dtypes = {tensor.dtype for tensor in state.values()}
            usual = usual_dtype(state.values())
            present = {self._options.dtype} if self._options.dtype in dtypes else dtypes
            self._edited[CONFIG] = configs.with_dtype(self._edited[CONFIG], usual, present)
        is_diffusers = "_diffusers_version" in self._edited.get(CONFIG, ())
        return "diffusion_pytorch_model" if is_diffusers else "model", state

    def write(self, stem: str, state: StateDict, folder: str) -> None:
        """Write `state` and the companion files into `folder`."""
        paths, place = self._companions.paths, Path(folder).expanduser().resolve()
        if (processor := self._companions.processor_without_outdated_parts()) is not None:
            self._edited[PROCESSOR] = processor
        files = {name: path.read_bytes() for name, path in paths.items()}
        files |= {name: configs.to_bytes(config) for name, config in self._edited.items()}
        already_there = {name for name, path in paths.items() if _folder_of(path, name) == place}
        is_in_place = place in (self._source.folder.resolve(), self._home.resolve())
        is_merge = self._adapter is not None
        target = OutputFolder(
            stem, state.keys(), files, already_there, is_in_place, is_merge, self.report
        )
        if is_in_place and _may_be_unrelated(self._source):
            target.check_holds_no_other_model(place)

        def write_files(root: Path) -> None:
            for name, data in files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(data)

        contents = Contents(
            {stem: state}, write_files, header=target.header(), outdated=target.outdated
        )
        write_folder(lambda: contents, folder, _MAX_SHARD_SIZE)
        dtypes = sorted({str(tensor.dtype).removeprefix("torch.") for tensor in state.values()})
        what = f"{len(state)} tensors in {', '.join(dtypes)}"
        if stem == ADAPTER:
            what = f"an adapter of {what}"
        beside = f", and {listed(sorted(files))}" if files else ""
        self.report.lines.append(f"Wrote {folder}: {what}{beside}")

    def _open(self, name: str) -> Opened:
        return open_source(name, self._options.rename, self._options.dtype, self.report)

    def _add_companions(self, scratch: Path) -> None:
        """Collect the companion files of --model and of the checkpoint.

        The config and the model's code come from --model. For the other files, such as the
        tokenizer, the checkpoint's own are preferred.
        """
        model, companions = self._options.model, self._companions
        if callable(model):
            with InitContext("cpu", lazy=True):
                built = model()
            contents_of(StandIn(built, None).model).write_configs(scratch)
        home = homes.folder_of(model, PATTERNS) if isinstance(model, str) else model and scratch
        if not isinstance(home, Path) or home.resolve() == self._home.resolve():
            companions.add(self._home)
        else:
            companions.add(home)
            of_model = [name for name in companions.paths if name.endswith(".py")]
            companions.add(self._home, without=[CONFIG, *of_model])
            if (home / ADAPTER_CONFIG).is_file():
                companions.paths[ADAPTER_CONFIG] = home / ADAPTER_CONFIG
        if isinstance(model, str) and (path := Path(model).expanduser()).is_file():
            if path.suffix != ".json":
                raise ValueError(f"--model {model} is a file, but not a config. Name its folder.")
            companions.paths[ADAPTER_CONFIG if path.name == ADAPTER_CONFIG else CONFIG] = path

    def _open_adapter(self, name: str, rules_used: set[Any]) -> adapters.Adapter:
        """Open the adapter of --adapter. Add the rename rules that it uses to `rules_used`."""
        report = ConversionReport()
        opened = open_source(name, self._options.rename, None, report)
        if opened.adapter_beside:  # the adapter's folder has the base model too
            report = ConversionReport()
            opened = open_source(str(opened.adapter_beside), self._options.rename, None, report)
        self.report.lines += report.lines
        rules_used |= opened.rules_used
        home = _home_of(opened)
        if not adapters.is_adapter(opened, (home / ADAPTER_CONFIG).is_file()):
            raise load_error(name, f"--adapter needs a PEFT adapter, such as {ADAPTER_NAMES[0]}.")
        if not (home / ADAPTER_CONFIG).is_file():
            raise adapters.no_config(name)
        config = read_json(home / ADAPTER_CONFIG)
        known = {path.parent for path in self._companions.paths.values()}
        new_tokens = added_token_ids(home).difference(*map(added_token_ids, known))
        if home.resolve() != self._home.resolve():
            self._companions.add(home, without=[CONFIG])
        of_model = read_json(home / CONFIG) if (home / CONFIG).is_file() else {}
        tensors, of_base = adapters.split(opened, config)
        # PEFT saves the weight of an adapted head too. In 4 bits it cannot have been trained, so
        # the head is taken from the base model, like every other 4-bit layer.
        tensors = {
            key: source
            for key, source in tensors.items()
            if not (isinstance(source, FourBit) and key.endswith(".base_layer.weight"))
        }
        _check_none_has_4_bits(name, tensors | of_base, "Save the adapter without its base model.")
        return adapters.Adapter(name, tensors, of_base, config, of_model, new_tokens)

    def _builder(self) -> models.Build:
        """Return a function that builds the model, or raise `UnknownModel`."""
        options = self._options
        if callable(options.model):
            return options.model
        if CONFIG not in self._edited:
            raise models.UnknownModel(f"{options.model or self._source.label} has no {CONFIG}")
        is_asked_for = options.model is not None or self._adapter is not None
        path = self._companions.paths[CONFIG]
        return models.builder(self._edited[CONFIG], path, options.trust_remote_code, is_asked_for)

    def _unchecked(self, cause: models.UnknownModel) -> StateDict:
        """Return the tensors under their saved keys, for lack of a model to check them against."""
        is_diffusers = "_diffusers_version" in self._edited.get(CONFIG, ())
        if (self._options.model is not None and not is_diffusers) or self._adapter is not None:
            advice = "" if self._options.model else " Or else name the model with --model."
            raise ValueError(f"The model is not known: {cause}.{advice}") from cause
        self._check_is_whole(
            f"There is no model to compare them with: {cause}. Name one with --model, as a folder "
            "or as package.module:function."
        )
        if not is_diffusers:
            _check_none_has_4_bits(
                self._source.label,
                self._source.tensors,
                f"There is no model: {cause}. Name one with --model.",
            )
        self.report.lines.append(f"The tensors were not checked against a model: {cause}.")
        return self._cast(self._source.tensors)

    def _check_is_whole(self, advice: str) -> None:
        """Raise if a rank's file could be missing from the source without any sign of that."""
        if self._source.has_inferred_shapes:
            raise load_error(
                self._source.label,
                f"its files do not record the whole shapes of {listed(self._source.tensors)}, so "
                f"nothing shows whether the last rank's file is missing. {advice}",
            )
        if self._source.may_lack_files:
            raise load_error(
                self._source.label,
                "nothing shows whether the last rank's file is missing, such as that of a "
                f"pipeline's last stage. {advice} {STATE_THE_SIZE}",
            )

    def _base_of_run(self, config: configs.Json) -> str | None:
        """Return the model that `--model` names if it has weights, or else the adapter's base."""
        if isinstance(model := self._options.model, str):
            path = Path(model).expanduser()
            is_other_folder = path.is_dir() and path.resolve() != self._home.resolve()
            has_weights = any((path / name).exists() for name in MODEL_NAMES)
            if (is_other_folder and has_weights) or not path.exists():
                return model
        return config.get("base_model_name_or_path")

    def _through_model(self, build: models.Build) -> StateDict:
        """Fill a lazy model from the source, merge any adapter, and return the tensors to write."""
        source, options = self._source, self._options
        with InitContext("cpu", lazy=True):
            original: Any = build()
            before = configs.values_of(original.config) if is_pretrained(original) else {}
            prefix = find_prefix(original, source.label, source.tensors)
            tensors = under(prefix, source.tensors)
            if self._adapter is None:
                filled = fill(original, source.label, tensors, options.dtype)
            else:
                filled = Merge(
                    build,
                    source.label,
                    tensors,
                    self._adapter,
                    options.dtype,
                    may_choose_class=not callable(options.model),
                    trust_remote_code=options.trust_remote_code,
                ).run(original)
        if not filled.keys and options.model is None and _may_be_unrelated(source):
            self._companions.paths.clear()
            self._edited.clear()
            raise models.UnknownModel(f"none of them belongs to the {CONFIG} beside {source.label}")
        outside = [key for key in source.tensors if not key.startswith(prefix)]
        is_named = callable(options.model) or not self._has_own_config()
        accounting.check_head(filled, source.label, is_named)
        absent = accounting.check(
            filled, source.label, outside, lambda: self._lacked_when_published(build, filled)
        )
        state, config = published(filled, absent, self._edited.get(CONFIG), before)
        carried = self._cast({key: tensors[key] for key in filled.unused})
        if taken := sorted(carried.keys() & state.keys()):
            raise load_error(source.label, f"it has {taken[0]} twice. Leave one out with --rename.")

        model: Any = filled.model
        if config is not None and is_pretrained(model):
            self._edited[CONFIG] = configs.stating_dtype(config, usual_dtype(state.values()))
            if original.can_generate() and not model.can_generate():
                self._companions.paths.pop(GENERATION_CONFIG, None)
        name = type(model).__name__
        if self._adapter is not None:
            self.report.lines.append(f"Merged {self._adapter.label} into {name}.")
        self.report.add(
            "Taken from the adapter's run, as the base model's differ", filled.retrained
        )
        self.report.add(f"Carried over, though {name} does not use them", carried)
        self.report.add(f"Left out, as the adapter is for {name}", filled.left_out)
        self.report.add("Absent, as in the published checkpoint", absent)
        return state | carried

    def _lacked_when_published(self, build: models.Build, filled: Filled) -> Collection[str]:
        """Return the model's names that the published checkpoint lacks, and that may stay absent.

        That checkpoint is the one that --model names, or else the source itself.
        """
        model = self._options.model
        if callable(model) or self._source.may_lack_files:
            return ()
        if model is None or self._has_own_config():
            # A source on the Hub counts as published. A local folder may be from a training job
            # that did not save everything, so it may lack only dispensable tensors.
            is_published = not Path(self._source.label).expanduser().exists()
            unfilled = accounting.unfilled_in(filled.model)
            return unfilled if is_published else accounting.dispensable(filled.model, unfilled)
        with contextlib.suppress(WeightsError), InitContext("cpu", lazy=True):
            tensors = open_source(model, {}, None, ConversionReport()).tensors
            return accounting.unfilled_in(fill(build(), model, tensors, None).model)
        return ()

    def _has_own_config(self) -> bool:
        return self._companions.paths[CONFIG].parent.resolve() == self._home.resolve()

    def _cast(self, tensors: Tensors) -> StateDict:
        dtype = self._options.dtype
        return {key: tape.from_source(cast(key, source, dtype)) for key, source in tensors.items()}


def _check_none_has_4_bits(label: str, tensors: Tensors, advice: str) -> None:
    if keys := [key for key, source in tensors.items() if isinstance(source, FourBit)]:
        raise load_error(
            label,
            f"{keys[0]} is in bitsandbytes' 4 bits, and only its layer shows whether it was "
            f"transposed, as a Conv1D's weight is. {advice}",
        )


def _home_of(source: Opened) -> Path:
    if Path(source.label).expanduser().exists():
        return homes.home_of_weights(source.folder)
    return homes.folder_of(source.label, PATTERNS)


def _may_be_unrelated(source: Opened) -> bool:
    """Return whether the source may be unrelated to the config in its folder.

    A projector's or a discriminator's own file is an example.
    """
    return source.is_one_file and Path(source.label).name not in MODEL_NAMES


def _folder_of(path: Path, name: str) -> Path:
    """Return the folder in which `path` has the relative `name`."""
    return path.parents[name.count("/")].resolve()
