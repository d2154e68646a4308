"""Open a file, an index or a set of files, each as the format that its first bytes show."""

from pathlib import Path

from paraminit.weights import distributed, folders
from paraminit.weights.checkpoint import Checkpoint, load_error, saved_over
from paraminit.weights.files import File
from paraminit.weights.missing_ranks import RANK, has_all_ranks
from paraminit.weights.pickles import ZIP_MAGIC
from paraminit.weights.pieces import PIECE
from paraminit.weights.rank_files import series_of_ranks
from paraminit.weights.safetensors import is_safetensors, open_safetensors
from paraminit.weights.torch_files import open_torch_file


def open_file(path: Path) -> Checkpoint:
    """Open a weight file, an index, or the metadata of a distributed checkpoint."""
    if PIECE.fullmatch(path.name):
        raise load_error(path, "it holds one rank's pieces of the tensors. Name its folder.")
    if path.name.endswith(distributed.METADATA):
        names = sorted(file.name for file in path.parent.iterdir())
        saves = distributed.metadata_files(path.parent, names)
        return distributed.open_distributed(next((s for s in saves if path in s), [path]))
    return _open_index(path) if path.suffix == ".json" else _open_tensors(File(path))


def open_files(folder: Path, names: list[str]) -> Checkpoint:
    """Open files without an index as one checkpoint. Raise if two of them have the same key."""
    folders.check_is_one_save(folder, names)
    merged = Checkpoint(str(folder), {})
    file_of: dict[str, str] = {}
    for name in names:
        part = open_file(folder / name)
        for key in part.tensors:
            if file_of.setdefault(key, name) != name:
                raise load_error(
                    folder,
                    f"{key} is in both {file_of[key]} and {name}, and no index says which to use. "
                    "Name one file.",
                )
        merged.add(part)
    if _may_be_of_ranks(names):
        merged.may_lack_files = not has_all_ranks(folder, names)
    return merged


def _may_be_of_ranks(names: list[str]) -> bool:
    """Return whether the files are numbered, and neither an index nor a name gives the total."""
    if all(name.endswith(".json") or folders.NUMBERED.fullmatch(name) for name in names):
        return False
    has_series = any(len(series) > 1 for series in series_of_ranks(names).values())
    return has_series or any(map(RANK.search, names))


def _open_tensors(file: File) -> Checkpoint:
    if file.head.startswith(b"GGUF"):
        raise load_error(file.path, folders.GGUF)
    is_named_so = file.path.suffix == ".safetensors" and not file.head.startswith(ZIP_MAGIC)
    return open_safetensors(file) if is_named_so or is_safetensors(file) else open_torch_file(file)


def _open_index(index: Path) -> Checkpoint:
    """Open all shard files that an index lists, and check that they have the listed keys."""
    merged, pinned = Checkpoint(str(index), {}), File(index)
    for name, keys in folders.read_index(index).items():
        if not (index.parent / name).exists():
            raise load_error(index, f"its shard {name} is missing.")
        shard = _open_tensors(File(index.parent / name))
        present = {*shard.tensors, *shard.extra_state}
        if absent := [key for key in keys if key not in present]:
            raise load_error(index, f"it places {absent[0]} in {name}, which has no such tensor.")
        merged.add(shard)  # as in `from_pretrained`, tensors that the index omits are loaded too
        merged.tensors.update({key: shard.tensors[key] for key in keys if key in shard.tensors})
    # `paraminit.save` removes the index before it touches a shard file. So if the index is
    # unchanged, all shard files are from one save.
    if not pinned.is_at_its_path():
        raise saved_over(index)
    return merged
