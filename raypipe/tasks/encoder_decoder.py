"""What the tasks for an encoder-decoder share: the decoder's inputs, and packing both sides."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

from raypipe.data.batching import BatchShape
from raypipe.data.labels import IGNORE_INDEX
from raypipe.data.rows import Array
from raypipe.errors import ConfigError
from raypipe.messages import first_line
from raypipe.partition.units import CROSS_MASK
from raypipe.tasks.base import MicroBatch
from raypipe.tasks.hub_task import Columns
from raypipe.tasks.language_model import LanguageModel, block_mask

_LAST_TOKEN = -1


class EncoderDecoder(LanguageModel):
    model_classes = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    causal_input = "decoder_input_ids"
    peft_type = "SEQ_2_SEQ_LM"
    _start: int | str = "it has not been built"
    """The decoder's first token, or why that is unknown."""

    def inspect_model(self, skeleton: Any) -> None:
        """By the model's own rule: mBART, for one, starts with the target's last token."""
        try:
            if hasattr(skeleton, "prepare_decoder_input_ids_from_labels"):
                labels = torch.from_numpy(self.sample_ids(1, 3)) + torch.tensor([[0], [1]])
                one, other = skeleton.prepare_decoder_input_ids_from_labels(labels=labels)[:, 0].tolist()
                self._start = one if one == other else _LAST_TOKEN
            else:
                self._start = int(self.model.config.decoder_start_token_id)
        except (ValueError, TypeError, AttributeError) as error:
            self._start = first_line(error)

    def shifted(self, labels: Array) -> Array:
        """The decoder's inputs. The padding on their right needs no mask, as the decoder is causal."""
        if isinstance(self._start, str):
            raise ConfigError(
                f"model={self.model.name} does not say how its decoder starts: {self._start}. Set "
                "decoder_start_token_id and pad_token_id in its config.json, or give each row decoder_input_ids."
            )
        ids = np.where(labels == IGNORE_INDEX, self.pad_id, labels)
        return np.append(ids[-1] if self._start == _LAST_TOKEN else self._start, ids[:-1])

    def sample_labels(self, ids: Array, shape: BatchShape) -> Columns:
        target = self.sample_ids(shape.rows, shape.targets) % self.target_vocabulary
        return {"decoder_input_ids": target, "labels": target}

    def partitions(self, owners: Array, target_owners: Array) -> dict[str, Array]:
        """Masks suffice for relative positions, such as T5's."""
        return {
            "attention_mask": block_mask(owners, owners),
            "decoder_attention_mask": block_mask(target_owners, target_owners, causal=True),
            CROSS_MASK: block_mask(target_owners, owners),
        }

    @property
    def arguments(self) -> dict[str, Any]:
        return {"use_cache": False}

    def labels_for_model_loss(self, batch: MicroBatch) -> Tensor | None:
        return batch.labels["targets"].view(batch.inputs["decoder_input_ids"].shape)

    @property
    def target_vocabulary(self) -> int:
        config = self.model.config
        apart = not getattr(config, "share_encoder_decoder_embeddings", True)
        return int(config.decoder_vocab_size) if apart else self.model.vocabulary
