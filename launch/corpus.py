"""Text as batches of tokens, in an order that does not depend on the number of ranks."""

import sys
import zlib
from argparse import Namespace
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import PreTrainedConfig


class Corpus:
    """Sequences of one length, shuffled anew on each pass.

    Attributes:
        position: How many sequences all ranks together have been given.
        description: What tells these sequences from any others.
    """

    def __init__(self, options: Namespace, config: PreTrainedConfig) -> None:
        tokens, length = _read_tokens(options), options.length
        vocabulary = config.get_text_config().vocab_size
        if not 2 <= length <= len(tokens):
            sys.exit(f"--length {length} is not between 2 and the text's {len(tokens)} tokens.")
        if tokens.max() >= vocabulary:
            sys.exit(f"The text has token {tokens.max()}, but the model knows only {vocabulary}.")
        self.position = 0
        self._sequences = tokens[: len(tokens) // length * length].reshape(-1, length)
        digest = zlib.crc32(self._sequences.astype("<u4"))
        self.description = f"{len(self._sequences):,} sequences of {length} tokens ({digest:08x})"
        self._batch_size, self._seed = options.batch_size, options.seed
        self._epoch, self._order = -1, np.arange(0)

    def next_batch(self, rank: int, ranks: int) -> tuple[torch.Tensor, float]:
        """This rank's sequences, and the factor on their mean loss that evens out uneven shares."""
        places = range(self.position, self.position + self._batch_size)[rank::ranks]
        self.position += self._batch_size
        tokens = torch.from_numpy(np.stack([self._sequence(place) for place in places])).long()
        return tokens, len(places) * ranks / self._batch_size

    def _sequence(self, place: int) -> np.ndarray:
        epoch, index = divmod(place, len(self._sequences))
        if epoch != self._epoch:
            shuffler = np.random.default_rng([self._seed % 2**64, epoch])
            self._epoch, self._order = epoch, shuffler.permutation(len(self._sequences))
        return self._sequences[self._order[index]]


def _read_tokens(options: Namespace) -> np.ndarray:
    text = options.text.read_bytes() if options.text else python_reference()
    if not options.tokenizer:
        return np.frombuffer(text, np.uint8)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    return np.array(tokenizer.encode(text.decode(errors="replace"), verbose=False))


def python_reference() -> bytes:
    """What `help()` shows of the language reference: some 400 kB of English."""
    return " ".join(word for topic in topics.values() for word in topic.split()).encode()
