"""`paraminit convert`: turn any readable checkpoint into a folder for `from_pretrained`.

Read `conversion.py` first, which runs these steps. `sources.py` opens the checkpoint. `models.py`
builds a lazy model from its config, and `filling.py` puts the checkpoint's tensors into that model.
`merging.py` merges an adapter, if one is given. `accounting.py` checks the tensors that are left
over on either side. `publishing.py` names the result as `save_pretrained` would, and `saving/`
writes it.

*Companions* are the files beside the weights, such as configs and tokenizers, and a checkpoint's
*home* is the folder that has them. A *run* is the whole state dict of a PEFT model as a trainer
saved it, with base weights among the adapter's. A checkpoint tensor has a *place* if the model has
a tensor for it.
"""
