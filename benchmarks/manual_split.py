"""Models split into layers by hand, as `torch.distributed.pipelining` needs them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]
Activations = tuple[Tensor, ...]


class Layer(NamedTuple):
    """The embeddings, a block or the head of a model."""

    modules: list[nn.Module]
    """The modules that hold the layer's parameters."""
    forward: Callable[..., Tensor | Activations]
    """A function of a micro-batch's inputs and the previous layer's outputs. The first layer gets the token ids."""


class ManualSegment(nn.Module):
    """Consecutive layers as one module, which runs them inside the context that `make_context` returns."""

    def __init__(self, layers: Sequence[Layer], make_context: Callable[[], Any]) -> None:
        super().__init__()
        self.layers = layers
        self.make_context = make_context
        self.layer_modules = nn.ModuleList()
        for layer in layers:
            self.layer_modules.extend(layer.modules)

    def forward(self, *activations: Tensor, **inputs: Tensor) -> Tensor | Activations:
        """Run the layers on the previous segment's outputs."""
        received = set(activations)
        with self.make_context():
            for layer in self.layers:
                output = layer.forward(inputs, *activations)
                activations = output if isinstance(output, tuple) else (output,)
        if len(activations) == 1:
            return output
        # A split backward pass can't take an input, or a view of one, for an output.
        return tuple(tensor.clone() if tensor in received else tensor for tensor in activations)


def split_into_layers(model: Any) -> list[Layer]:
    """Return the embeddings, each block and the head of a GPT-2, BERT, DistilBERT or T5."""
    splitters = {"gpt2": _split_gpt2, "bert": _split_bert, "distilbert": _split_distilbert, "t5": _split_t5}
    return list(splitters[model.config.model_type](model))


def _split_gpt2(model: Any) -> Iterator[Layer]:
    body = model.transformer

    def embed(_: Inputs, input_ids: Tensor) -> Tensor:
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        return body.drop(body.wte(input_ids) + body.wpe(positions))

    yield Layer([body.wte, body.wpe], embed)
    for block in body.h:
        yield _make_sequential_layer(block)
    yield _make_sequential_layer(body.ln_f, model.lm_head)


def _split_bert(model: Any) -> Iterator[Layer]:
    yield _make_sequential_layer(model.bert.embeddings)
    for block in model.bert.encoder.layer:
        yield _make_masked_layer(block)
    yield _make_sequential_layer(model.bert.pooler, model.dropout, model.classifier)


def _split_distilbert(model: Any) -> Iterator[Layer]:
    yield _make_sequential_layer(model.distilbert.embeddings)
    for block in model.distilbert.transformer.layer:
        yield _make_masked_layer(block)
    if hasattr(model, "classifier"):
        head = nn.Sequential(model.pre_classifier, nn.ReLU(), model.dropout, model.classifier)
        yield Layer([head], lambda _, hidden: head(hidden[:, 0]))
    else:
        yield _make_sequential_layer(
            model.vocab_transform, model.activation, model.vocab_layer_norm, model.vocab_projector
        )


def _split_t5(model: Any) -> Iterator[Layer]:
    """Yield T5's layers. They pass on the position bias, and in the decoder also the encoder's output."""
    encoder = model.encoder
    decoder = model.decoder
    # Only the first block of each stack has the weights of the position bias.
    encoder_attention = encoder.block[0].layer[0].SelfAttention
    decoder_attention = decoder.block[0].layer[0].SelfAttention

    def start_encoder(_: Inputs, input_ids: Tensor) -> Activations:
        hidden = encoder.dropout(model.shared(input_ids))
        length = hidden.shape[1]
        return hidden, encoder_attention.compute_bias(length, length).contiguous()

    def run_encoder_block(block: Any, inputs: Inputs, hidden: Tensor, bias: Tensor) -> Activations:
        return block(hidden, _get_attention_mask(inputs), bias)[0], bias

    def start_decoder(inputs: Inputs, encoded: Tensor, _: Tensor) -> Activations:
        # A split backward pass gives a weight its gradient only through outputs that depend on the segment's inputs.
        zero = 0 * encoded[0, 0, 0]
        hidden = decoder.dropout(model.shared(inputs["decoder_input_ids"]) + zero)
        length = hidden.shape[1]
        bias = (decoder_attention.compute_bias(length, length) + zero).contiguous()
        return hidden, bias, encoder.dropout(encoder.final_layer_norm(encoded))

    def run_decoder_block(block: Any, inputs: Inputs, hidden: Tensor, bias: Tensor, encoded: Tensor) -> Activations:
        causal_mask = torch.ones_like(bias[:, :1], dtype=torch.bool).tril()
        return block(hidden, causal_mask, bias, encoded, _get_attention_mask(inputs))[0], bias, encoded

    def compute_logits(_: Inputs, hidden: Tensor, *unused: Tensor) -> Tensor:
        hidden = decoder.dropout(decoder.final_layer_norm(hidden))
        if model.config.scale_decoder_outputs:
            hidden = hidden * model.model_dim**-0.5
        return model.lm_head(hidden)

    yield Layer([model.shared, encoder_attention.relative_attention_bias], start_encoder)
    for block in encoder.block:
        yield Layer([block], partial(run_encoder_block, block))
    yield Layer([model.shared, decoder_attention.relative_attention_bias, encoder.final_layer_norm], start_decoder)
    for block in decoder.block:
        yield Layer([block], partial(run_decoder_block, block))
    yield Layer([decoder.final_layer_norm, model.lm_head], compute_logits)


def _make_sequential_layer(*modules: nn.Module) -> Layer:
    sequential = nn.Sequential(*modules)
    return Layer([sequential], lambda _, hidden: sequential(hidden))


def _make_masked_layer(block: nn.Module) -> Layer:
    """Return a layer that calls `block` with the micro-batch's attention mask."""
    return Layer([block], lambda inputs, hidden: block(hidden, _get_attention_mask(inputs)))


def _get_attention_mask(inputs: Inputs) -> Tensor | None:
    """Return the padding mask in the four dimensions that attention takes, or None if nothing is padded."""
    if "attention_mask" not in inputs:
        return None
    return inputs["attention_mask"][:, None, None].bool()
