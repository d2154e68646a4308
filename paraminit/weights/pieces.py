"""Read a folder that torch's `HuggingFaceStorageWriter(save_distributed=True)` wrote.

Each rank wrote its own piece of every tensor to safetensors files, whose metadata says where the
piece begins. Nothing records a tensor's whole shape, so it is taken to be the box around the
pieces. Nothing records the number of ranks either, so only a model's shapes can show that all files
are here.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

import torch

from paraminit.base.boxes import box_at
from paraminit.weights.checkpoint import Checkpoint, load_error
from paraminit.weights.chunks import Chunked, OpenChunk
from paraminit.weights.files import File
from paraminit.weights.safetensors import read_safetensors

PIECE = re.compile(r"shard-(\d+)-model-(\d+)-of-(\d+)\.safetensors")


def open_pieces(folder: Path) -> Checkpoint:
    names = [match for path in sorted(folder.iterdir()) if (match := PIECE.fullmatch(path.name))]
    total = max(int(name[3]) for name in names)
    if absent := set(range(1, total + 1)) - {int(name[2]) for name in names}:
        raise load_error(folder, f"the files shard-*-model-{min(absent):05}-of-* are missing.")
    pieces = defaultdict(list)
    for name in names:
        for key, piece in _pieces_in(File(folder / name[0])).items():
            pieces[key].append(piece)
    checkpoint = Checkpoint(str(folder), {}, has_inferred_shapes=True, may_lack_files=True)
    for key, chunks in pieces.items():
        if len({(len(box), source.dtype) for box, source in chunks}) > 1:
            raise load_error(folder, f"the pieces of {key} are from different saves.")
        filled = [piece for piece in chunks if piece.source.shape.numel()] or chunks[:1]
        sides = zip(*(piece.box for piece in filled), strict=True)
        shape = torch.Size([max(part.stop for part in side) for side in sides])
        checkpoint.tensors[key] = Chunked(folder, key, shape, chunks[0].source.dtype, filled)
    return checkpoint


def _pieces_in(file: File) -> dict[str, OpenChunk]:
    tensors, metadata = read_safetensors(file)
    try:
        places = json.loads(metadata["DCP_SHARDING_INFO"])
        return {
            key: OpenChunk(box_at(places[key]["saved_offsets"], source.shape), source)
            for key, source in tensors.items()
        }
    except (KeyError, TypeError, ValueError) as error:
        raise load_error(file.path, "its metadata does not say where its pieces belong.") from error
