"""Models cut into layers by hand, as `torch.distributed.pipelining` needs them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]
State = tuple[Tensor, ...]


class Layer(NamedTuple):
    modules: list[nn.Module]
    run: Callable[..., Tensor | State]
    """From a micro-batch's inputs and what the layer before it gave. The first layer gets the token ids."""


class Piece(nn.Module):
    def __init__(self, layers: Sequence[Layer], precision: Callable[[], Any]) -> None:
        super().__init__()
        self.layers, self.precision = layers, precision
        self.held = nn.ModuleList(module for layer in layers for module in layer.modules)

    def forward(self, *state: Tensor, **inputs: Tensor) -> Tensor | State:
        given = set(state)
        with self.precision():
            for layer in self.layers:
                output = layer.run(inputs, *state)
                state = output if isinstance(output, tuple) else (output,)
        # A split backward pass can't take an input, or a view of one, for an output.
        return tuple(each.clone() if each in given else each for each in state) if len(state) > 1 else output


def layers_of(model: Any) -> list[Layer]:
    """The embeddings, each block, and the head."""
    families = {"gpt2": _gpt2, "bert": _bert, "distilbert": _distilbert, "t5": _t5}
    return list(families[model.config.model_type](model))


def _gpt2(model: Any) -> Iterator[Layer]:
    body = model.transformer

    def embed(_: Inputs, ids: Tensor) -> Tensor:
        return body.drop(body.wte(ids) + body.wpe(torch.arange(ids.shape[1], device=ids.device)))

    yield Layer([body.wte, body.wpe], embed)
    yield from map(_chain, body.h)
    yield _chain(body.ln_f, model.lm_head)


def _bert(model: Any) -> Iterator[Layer]:
    yield _chain(model.bert.embeddings)
    yield from map(_masking, model.bert.encoder.layer)
    yield _chain(model.bert.pooler, model.dropout, model.classifier)


def _distilbert(model: Any) -> Iterator[Layer]:
    yield _chain(model.distilbert.embeddings)
    yield from map(_masking, model.distilbert.transformer.layer)
    if hasattr(model, "classifier"):
        head = nn.Sequential(model.pre_classifier, nn.ReLU(), model.dropout, model.classifier)
        yield Layer([head], lambda _, hidden: head(hidden[:, 0]))
    else:
        yield _chain(model.vocab_transform, model.activation, model.vocab_layer_norm, model.vocab_projector)


def _t5(model: Any) -> Iterator[Layer]:
    encoder, decoder = model.encoder, model.decoder

    def bias(stack: Any, hidden: Tensor) -> Tensor:
        return stack.block[0].layer[0].SelfAttention.compute_bias(hidden.shape[1], hidden.shape[1])

    def embed(_: Inputs, ids: Tensor) -> State:
        hidden = encoder.dropout(model.shared(ids))
        return hidden, bias(encoder, hidden).contiguous()

    def encode(block: Any, inputs: Inputs, hidden: Tensor, positions: Tensor) -> State:
        return block(hidden, _mask(inputs), positions)[0], positions

    def turn(inputs: Inputs, encoded: Tensor, _: Tensor) -> State:
        # A split backward pass gives a weight its gradient only through outputs that depend on the piece's inputs.
        zero = 0 * encoded[0, 0, 0]
        hidden = decoder.dropout(model.shared(inputs["decoder_input_ids"]) + zero)
        return hidden, (bias(decoder, hidden) + zero).contiguous(), encoder.dropout(encoder.final_layer_norm(encoded))

    def decode(block: Any, inputs: Inputs, hidden: Tensor, positions: Tensor, encoded: Tensor) -> State:
        causal = torch.ones_like(positions[:, :1], dtype=torch.bool).tril()
        return block(hidden, causal, positions, encoded, _mask(inputs))[0], positions, encoded

    def project(_: Inputs, hidden: Tensor, *others: Tensor) -> Tensor:
        hidden = decoder.dropout(decoder.final_layer_norm(hidden))
        return model.lm_head(hidden * model.model_dim**-0.5 if model.config.scale_decoder_outputs else hidden)

    first, second = (each.block[0].layer[0].SelfAttention.relative_attention_bias for each in (encoder, decoder))
    yield Layer([model.shared, first], embed)
    yield from (Layer([block], partial(encode, block)) for block in encoder.block)
    yield Layer([model.shared, second, encoder.final_layer_norm], turn)
    yield from (Layer([block], partial(decode, block)) for block in decoder.block)
    yield Layer([decoder.final_layer_norm, model.lm_head], project)


def _chain(*modules: nn.Module) -> Layer:
    chain = nn.Sequential(*modules)
    return Layer([chain], lambda _, hidden: chain(hidden))


def _masking(block: nn.Module) -> Layer:
    return Layer([block], lambda inputs, hidden: block(hidden, _mask(inputs)))


def _mask(inputs: Inputs) -> Tensor | None:
    return inputs["attention_mask"][:, None, None].bool() if "attention_mask" in inputs else None
