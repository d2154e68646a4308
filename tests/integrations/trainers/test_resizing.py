import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

import paraminit


class ManyHeads(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embedding, self.heads = nn.Embedding(8, 4), nn.ModuleList([nn.Linear(4, 8)])

    def get_input_embeddings(self):
        return self.embedding

    def get_output_embeddings(self):
        return self.heads

    def _resize_token_embeddings(self, count, *args, **kwargs):
        self.embedding = self._get_resized_embeddings(self.embedding, count)
        return self.embedding


def test_a_model_whose_head_has_no_weight_of_its_own_resizes_as_plainly():
    def resized():
        torch.manual_seed(0)
        model = ManyHeads._from_config(PretrainedConfig())
        model.resize_token_embeddings(10)
        return model

    expected = resized()
    with paraminit.enable():
        model = resized()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
