"""Build the lazy model that a PEFT adapter was trained on, and merge the adapter into it.

The adapter may have been trained on another class than the checkpoint's: a reward model on a
language model's weights, or the text part of a vision-language model. The adapter's config only
hints at the class. So each class that it allows is tried, and the first that takes all the
adapter's tensors is used.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from paraminit.converting import ties
from paraminit.converting.adapters import PREFIX, Adapter, is_in_use
from paraminit.converting.applying import Misfit, apply, peft_config
from paraminit.converting.filling import Filled, fill
from paraminit.converting.models import Build, remote_auto_class
from paraminit.converting.sources import Tensors
from paraminit.errors import WeightsError
from paraminit.loading.adapters import name_in_base
from paraminit.loading.conversions import is_pretrained
from paraminit.loading.entries import find_entries
from paraminit.modules.holdings import TensorKind

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_SETTINGS_OF_A_RUN = ("pad_token_id", "bos_token_id", "eos_token_id", "problem_type")
_Make = Callable[[Any], nn.Module]


class Merge:
    """One merge of an adapter into a checkpoint. Call `run` inside a lazy `InitContext` block.

    Without `may_choose_class`, only the model that `build` returns is tried.
    """

    def __init__(
        self,
        build: Build,
        label: str,
        tensors: Tensors,
        adapter: Adapter,
        dtype: torch.dtype | None,
        *,
        may_choose_class: bool,
        trust_remote_code: bool,
    ) -> None:
        self._build, self._adapter, self._config = build, adapter, peft_config(adapter)
        self._may_choose_class, self._trust = may_choose_class, trust_remote_code
        self._fill = functools.partial(fill, label=label, tensors=tensors, dtype=dtype)
        # The shapes of the adapter's and the run's tensors, by their names in a plain model. They
        # show the size of a head or an embedding that was saved whole.
        self._shapes = {
            name_in_base(key.removeprefix(PREFIX)): source.shape
            for key, source in (adapter.of_base | adapter.tensors).items()
        }

    def run(self, original: nn.Module) -> Filled:
        """Return the merged model. `original` is a model from `build`, and is only inspected."""
        errors = []
        for make in self._classes(original):
            try:
                return self._merge_as(make)
            except Misfit as error:
                errors.append(error)
        raise WeightsError(str(errors[0])) from errors[0].__cause__

    def _classes(self, original: Any) -> Iterator[_Make | None]:
        """Yield a constructor for each candidate class, likeliest first.

        A constructor takes a config. None stands for the checkpoint's own class.
        """
        if not (self._may_choose_class and is_pretrained(original)):
            yield None
            return
        import transformers

        task = getattr(self._config.task_type, "value", self._config.task_type)
        name = (self._config.auto_mapping or {}).get("base_model_class", "")
        # Users set these two task types for any model that generates, even a vision-language model.
        # So the checkpoint's own class comes first if it can generate.
        is_original = original.can_generate() if task in ("CAUSAL_LM", "SEQ_2_SEQ_LM") else not task
        is_original = is_original and (task or name in ("", type(original).__name__))
        if is_original:
            yield None
        auto = getattr(transformers, _AUTO_CLASSES[task]) if task in _AUTO_CLASSES else None
        if auto := auto or (self._trust and remote_auto_class(original.config, name)):
            yield functools.partial(auto.from_config, trust_remote_code=self._trust)
        elif name != type(original).__name__ and (named := getattr(transformers, name, None)):
            yield lambda config: named(_config_for(named, config))
        if not is_original:
            yield None
        if not (task or name) and len(fitting := self._classes_with_tensors_of_run(original)) == 1:
            yield fitting[0]

    def _classes_with_tensors_of_run(self, original: Any) -> list[_Make]:
        """Return the constructors of the classes that have exactly the run's tensors.

        A run's whole state dict shows its class even if its config names no task.
        """
        import transformers

        of_base = self._adapter.of_base.items()
        names = {
            name_in_base(key.removeprefix(PREFIX))
            for key, source in of_base
            if is_in_use(key, source)
        }
        fitting: list[_Make] = []
        if not names:
            return fitting
        for auto in _AUTO_CLASSES.values():
            make = functools.partial(
                getattr(transformers, auto).from_config, trust_remote_code=self._trust
            )
            with contextlib.suppress(Misfit):
                entries = find_entries(self._construct(make, original.config))
                if names <= entries.keys() <= self._shapes.keys():
                    fitting.append(make)
        return fitting

    def _merge_as(self, make: _Make | None) -> Filled:
        """Build, fill and merge one candidate class. Raise `Misfit` if the adapter does not fit."""
        original: Any = self._build()
        model = original if make is None else self._construct(make, original.config)
        if is_pretrained(model) and self._may_choose_class and self._set_labels(model):
            model = self._construct(make or type(original), original.config)
        filled = self._fill(model, padded=self._resize_embeddings(model))
        self._check_added_tokens(model)
        apply(self._adapter, self._config, filled)
        if is_pretrained(model):
            self._take_settings(model.config)
        if model is original:
            return filled
        of_original = self._fill(original)
        if (
            model.config is not original.config
            and model.config is original.config.get_text_config()
        ):
            if _put_back(filled, of_original):
                of_original.retrained = filled.retrained
                return of_original
        unused_by_both = set(of_original.unused)
        filled.left_out = [key for key in filled.unused if key not in unused_by_both]
        filled.unused = [key for key in filled.unused if key in unused_by_both]
        filled.ignored |= of_original.ignored
        filled.has_new_head = type(model) is not type(original) and model.base_model is not model
        return filled

    def _take_settings(self, config: Any) -> None:
        """Copy the run's token ids and problem type into `config`.

        They matter: a reward model reads its score at the last token that is not padding.
        """
        saved = self._adapter.model_config
        for target, values in (
            (config, saved),
            (config.get_text_config(), saved.get("text_config")),
        ):
            for key in _SETTINGS_OF_A_RUN:
                if values and values.get(key) is not None:
                    setattr(target, key, values[key])

    def _construct(self, make: _Make, config: Any) -> Any:
        """Return `make(config)`, or raise `Misfit` if transformers has no such class."""
        try:
            return make(config)
        except (ValueError, TypeError, AttributeError) as error:
            raise Misfit(
                f"{self._adapter.label} was trained on a class that transformers does not have for "
                f"{type(config).__name__}: {str(error).partition(chr(10))[0]}"
            ) from error

    def _set_labels(self, model: Any) -> bool:
        """Set the config's labels from the adapter, and return whether their number changed.

        Only the shape of the saved head says how many labels it has.
        """
        config, count = model.config, model.config.num_labels
        for name, entry in find_entries(model).items():
            if (shape := self._shapes.get(name)) and shape[1:] == entry.shape[1:]:
                if entry.shape[0] == count != shape[0]:
                    config.num_labels = shape[0]
        labels = self._adapter.model_config.get("id2label") or {}
        if not model.can_generate() and len(labels) == config.num_labels:
            config.id2label = {int(number): label for number, label in labels.items()}
            config.label2id = {label: number for number, label in config.id2label.items()}
        return config.num_labels != count

    def _resize_embeddings(self, model: Any) -> list[str]:
        """Make room for added tokens, and return the names whose new rows may start as zeros."""
        if not (layers := _embeddings_of(model)):
            return []
        before = find_entries(model)
        weights = {n: e for n, e in before.items() if e.holdings[0].module in layers and e.shape}
        rows = len(layers[0].weight)
        saved = [self._shapes[name][0] for name in weights if self._shapes.get(name)]
        # An adapter that trains single tokens need not save the embedding, if it has all new rows.
        tokens = {name: self._trained_tokens(name, model) for name in weights}
        size = next(iter(saved), max(rows, *(1 + max(ids, default=0) for ids in tokens.values())))
        if size == rows or size in (entry.shape[0] for entry in weights.values()):
            return []
        model.resize_token_embeddings(size, mean_resizing=False)
        after = find_entries(model)
        covered = {name for name, ids in tokens.items() if ids.issuperset(range(rows, size))}
        return [
            name
            for names in ties.groups_of(after)
            for name in names
            if after[name].shape != before[name].shape
            # transformers pads a buffer, such as BART's bias of the logits, with zeros.
            if covered.intersection(names) or after[name].holdings[0].kind is TensorKind.BUFFER
        ]

    def _trained_tokens(self, name: str, model: Any) -> set[int]:
        """Return the rows of the weight `name` that the adapter replaces."""
        path, _, key = name.rpartition(".")
        indices = getattr(self._config, "trainable_token_indices", None)
        indices = indices or getattr(self._config, "token_indices", None) or {}
        if isinstance(indices, dict):
            indices = next((ids for end, ids in indices.items() if path.endswith(end)), [])
        elif model.get_submodule(path) is not model.get_input_embeddings():
            return set()
        return set(indices) if key == "weight" else set()

    def _check_added_tokens(self, model: nn.Module) -> None:
        """Raise if the adapter's tokenizer has a token that the embedding has no row for."""
        if (layers := _embeddings_of(model)) and self._adapter.new_tokens:
            if (last := max(self._adapter.new_tokens)) >= (rows := len(layers[0].weight)):
                raise WeightsError(
                    f"The tokenizer of {self._adapter.label} adds the token {last}, but the "
                    f"embedding has {rows} rows, and the adapter does not hold a larger one. Save "
                    "it again with save_embedding_layers=True. To merge it without the new "
                    "tokens, take the tokenizer's files out of its folder."
                )


def _embeddings_of(model: Any) -> list[Any]:
    """Return the token embedding and the output head, or [] if the model takes no tokens."""
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (AttributeError, NotImplementedError):
        return []
    return layers if isinstance(layers[0], nn.Embedding) else []


def _config_for(model_class: Any, config: Any) -> Any:
    text = config.get_text_config()
    return text if type(text) is model_class.config_class else config


def _put_back(part: Filled, whole: Filled) -> bool:
    """Give the whole model the merged tensors of its text part.

    Return False, with nothing changed, if the part has a tensor that the whole lacks, such as a new
    head.
    """
    entries, of_part = find_entries(whole.model), find_entries(part.model)
    by_origin = {(*keys, entries[name].key): name for name, keys in whole.keys.items()}
    names = {
        name: by_origin.get((*part.keys.get(name, ()), entry.key), name)
        for name, entry in of_part.items()
    }
    if not entries.keys() >= set(names.values()):
        return False
    for name, name_in_whole in names.items():
        ties.put(entries[name_in_whole], ties.tensor_of(of_part[name]))
    return True
