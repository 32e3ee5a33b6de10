"""The asynchronous algorithms from their definitions: one process, an unsplit model, and nothing from raypipe.

The replay goes through the micro-batches one at a time. It keeps a copy of the weights and the optimizer of every step,
and looks up in that history the weights that each segment would have had in a real pipeline.
"""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._pytree import tree_map_only
from transformers import get_scheduler

from tests import reference

PEFT_PREFIX = "base_model.model."


@dataclass
class ReplayedSegment:
    """The weights that one segment is the first to use, with their optimizer."""

    weights: dict
    optimizer: torch.optim.Optimizer
    max_norm: float
    mean_squares: dict = field(default_factory=lambda: defaultdict(float))
    """The gap penalty's running mean for each weight."""

    def step(self, lr, gradients):
        for name, weight in self.weights.items():
            weight.grad = gradients[name].clone() if name in gradients else torch.zeros_like(weight)
        torch.nn.utils.clip_grad_norm_(self.weights.values(), self.max_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()


class Replay:
    """Trains on `rows` as `settings` say, and leaves the trained `model` and each step's `losses`, `norms` and `gaps`.

    `stash`, `predict` (None, "momentum" or "aggregate"), `penalty` and `delayed` make up the algorithm. `prepare` may
    change or wrap the loaded model.
    """

    def __init__(self, settings, rows, stash=False, predict=None, penalty=False, delayed=False, prepare=None):
        self.settings = settings
        self.rows = rows
        self.task = settings["task"]
        self.stash = stash
        self.predict = predict
        self.penalty = penalty
        self.delayed = delayed
        self.optimizer_settings = settings["optimizer"]
        self.beta2 = self.optimizer_settings.get("betas", (0.9, 0.999))[1]
        self.eps = self.optimizer_settings.get("eps", 1e-8)

        model = reference.AUTO[self.task].from_pretrained(settings["model"], use_kernels=False)
        if prepare:
            model = prepare(model)
        self.model = model.to(settings.get("device", "cpu")).train()
        self.modules = {name.removeprefix(PEFT_PREFIX): module for name, module in self.model.named_modules()}
        self.weight_decays = reference.weight_decays(self.model, self.optimizer_settings)
        self.segment_of = self._find_segments_of_parameters()
        self.first_name_of = self._find_first_names()
        self.segments = self._build_segments()
        self.lrs = self._compute_lrs()

        self.losses = []
        self.norms = []
        self.gaps = []
        for step in range(settings["steps"]):
            self._train_step(step)

    def _find_segments_of_parameters(self):
        """Return, for each name of each trained parameter in running order, the segment that uses it by that name."""
        segment_of = {}
        cuts_passed = set()

        def record(path, module):
            if not path:  # a preference loss runs the model once for each answer
                cuts_passed.clear()
            if path.removeprefix(PEFT_PREFIX) in self.settings["cuts"]:
                cuts_passed.add(path)
            for name, parameter in module.named_parameters(path, recurse=False):
                if parameter.requires_grad:
                    segment_of[name] = len(cuts_passed)

        hooks = []
        for path, module in self.model.named_modules():
            hooks.append(module.register_forward_pre_hook(lambda module, _, path=path: record(path, module)))
        reference.summed_loss(self.model, self.rows[:1], self.task)
        for hook in hooks:
            hook.remove()
        return segment_of

    def _find_first_names(self):
        """Return, for each name of each trained parameter, the name under which the model first uses it."""
        first_names = {}
        for name in self.segment_of:
            first_names.setdefault(id(self.model.get_parameter(name)), name)
        return {name: first_names[id(self.model.get_parameter(name))] for name in self.segment_of}

    def _build_segments(self):
        weights_by_segment = defaultdict(dict)
        for name in self.first_name_of.values():
            weights_by_segment[self.segment_of[name]][name] = self.model.get_parameter(name)
        total_numel = sum(count_elements(weights) for weights in weights_by_segment.values())

        options = dict(self.optimizer_settings)
        for key in ("name", "clip", "schedule", "warmup", "weight_decay", "no_decay"):
            options.pop(key, None)
        segments = {}
        for index, weights in weights_by_segment.items():
            max_norm = (self.optimizer_settings["clip"] or math.inf) * (count_elements(weights) / total_numel) ** 0.5
            groups = reference.parameter_groups(weights, self.weight_decays)
            optimizer = reference.OPTIMIZERS[self.optimizer_settings["name"]](groups, **options)
            segments[index] = ReplayedSegment(weights, optimizer, max_norm)
        return segments

    def _compute_lrs(self):
        schedule = self.optimizer_settings["schedule"].replace("constant", "constant_with_warmup")
        warmup = self.optimizer_settings.get("warmup", 0)
        steps = self.settings["steps"]
        scheduler = get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)]), warmup, steps)
        return [self.optimizer_settings["lr"] * scheduler.lr_lambdas[0](step) for step in range(steps)]

    def _train_step(self, step):
        agg = self.settings["agg"]
        replicas = self.settings.get("replicas", 1)
        if step % self.settings["checkpoint"]["every"] == 0:  # the pipeline is empty
            self.history = []
            self.grads_before_slot = defaultdict(dict)
        first_slot = len(self.history) * agg
        self.history.append(copy.deepcopy(self.segments))

        batch = self._get_batch(step)
        micro_batches = split_evenly(batch, agg * replicas)
        _, label_count = reference.summed_loss(self.model, batch, self.task)
        step_loss = 0.0
        gaps = []
        replica_grads = [{} for _ in range(replicas)]
        for slot in range(first_slot, first_slot + agg):
            for replica, accumulated in enumerate(replica_grads):
                self.grads_before_slot[slot, replica] = dict(accumulated)
                micro = slot % agg * replicas + replica
                if micro >= len(micro_batches):
                    continue
                forward_weights = self._get_forward_weights(slot, replica, step)
                loss, gradients = self._compute_gradients(micro_batches[micro], forward_weights, label_count)
                step_loss += loss
                current_weights = self._get_current_weights()
                gaps.append(total_norm(weight - forward_weights[name] for name, weight in current_weights.items()))
                for name, gradient in gradients.items():
                    if self.penalty and step > 0:
                        gradient = self._penalize(name, gradient, forward_weights, step, len(micro_batches))
                    accumulated[name] = accumulated.get(name, 0) + gradient

        step_grads = {}
        for name in dict.fromkeys(name for accumulated in replica_grads for name in accumulated):
            step_grads[name] = sum(accumulated.get(name, 0) for accumulated in replica_grads)
        self.losses.append(step_loss)
        self.norms.append(total_norm(step_grads.values()))
        self.gaps.append(np.mean(gaps))
        self._step_optimizers(step, step_grads)

    def _get_batch(self, step):
        size = self.settings["batch"]
        start = step % math.ceil(len(self.rows) / size) * size
        return self.rows[start : start + size]

    def _get_current_weights(self):
        weights = {}
        for segment in self.segments.values():
            weights.update(detach_all(segment.weights))
        return weights

    def _get_forward_weights(self, slot, replica, step):
        """Return the weights of every segment at the time when it runs `slot` forward."""
        agg = self.settings["agg"]
        weights = {}
        for index in self.segments:
            later_segments = len(self.settings["cuts"]) - index
            finished_slots = max(0, slot - later_segments)  # those that this segment has run backward by then
            version = max(slot // agg - 1, 0) if self.delayed else finished_slots // agg
            segment = copy.deepcopy(self.history[version][index])
            if self.predict:
                staleness = slot // agg - version
                gradients = self.grads_before_slot[finished_slots, replica] if self.predict == "aggregate" else {}
                for lr in self.lrs[step - staleness : step]:
                    segment.step(lr, gradients)
                    gradients = {}
            weights.update(detach_all(segment.weights))
        return weights

    def _compute_gradients(self, rows, forward_weights, label_count):
        """Return a micro-batch's loss and gradients.

        The backward pass runs each segment on its own weights, from the inputs that the forward pass gave it.
        """
        activations = []

        def record_activation(tensor):
            activations.append(tensor)
            return tensor

        def replay_activation(tensor):
            """Take the value from the forward pass, and send the gradient to `tensor`."""
            return activations.pop(0) + (tensor - tensor.detach())

        with torch.no_grad():
            weights = {name: forward_weights[first_name] for name, first_name in self.first_name_of.items()}
            loss = self._compute_loss(rows, weights, record_activation)

        current_weights = self._get_current_weights()
        backward_weights = {}
        for name, first_name in self.first_name_of.items():
            is_later_use_of_tie = self.segment_of[name] > self.segment_of[first_name]
            source = forward_weights if self.stash or is_later_use_of_tie else current_weights
            backward_weights[name] = source[first_name].detach().requires_grad_()
        (self._compute_loss(rows, backward_weights, replay_activation) / label_count).backward()

        gradients = defaultdict(int)
        for name, weight in backward_weights.items():
            if weight.grad is not None:  # a micro-batch without images does not reach the tower
                gradients[self.first_name_of[name]] += weight.grad
        return loss.item() / label_count, gradients

    def _compute_loss(self, rows, weights, at_cut):
        """Return the summed loss on `weights`, with each float tensor that crosses a cut passed through `at_cut`."""

        def cross_cut(tree):
            return tree_map_only(torch.Tensor, lambda x: at_cut(x) if x.is_floating_point() else x, tree)

        hooks = []
        for name in self.settings["cuts"]:
            module = self.modules[name]
            hooks.append(module.register_forward_pre_hook(lambda _, *inputs: cross_cut(inputs), with_kwargs=True))
            if "ln_2" in name:
                hooks += carry_into_residual(self.modules[name.removesuffix(".ln_2")])
        if self.task == "seq2seq":  # the tests cut between the encoder and the decoder's blocks
            final_norm = self.modules["encoder.final_layer_norm"]
            hooks.append(final_norm.register_forward_hook(lambda module, inputs, output: cross_cut(output)))
        with _reparametrize_module(self.model, weights, tie_weights=False):
            loss, _ = reference.summed_loss(self.model, rows, self.task)
        for hook in hooks:
            hook.remove()
        return loss

    def _penalize(self, name, gradient, forward_weights, step, micro_batch_count):
        weight = self._get_current_weights()[name]
        gap = (weight - forward_weights[name]).abs()
        mean_square = self.segments[self.segment_of[name]].mean_squares[name]
        if self.optimizer_settings["name"] != "sgd":
            typical_step = (mean_square / (1 - self.beta2**step)).sqrt() + self.eps
            return gradient / (1 + gap / typical_step)
        typical_step = self.optimizer_settings["lr"] * ((mean_square / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8)
        decay = self.weight_decays[name] * weight / micro_batch_count  # which the optimizer adds again
        return (gradient + decay) / (1 + gap / typical_step) - decay

    def _step_optimizers(self, step, gradients):
        """Step every segment, and update the gap penalty's running means."""
        for index, segment in self.segments.items():
            segment.step(self.lrs[step], gradients)
            for name, weight in segment.weights.items():
                old_weight = self.history[-1][index].weights[name].detach()
                if self.optimizer_settings["name"] != "sgd":
                    sample = weight.detach() - old_weight
                elif self.optimizer_settings.get("momentum"):
                    sample = segment.optimizer.state[weight]["momentum_buffer"]
                else:
                    sample = weight.grad + self.weight_decays[name] * old_weight
                segment.mean_squares[name] = self.beta2 * segment.mean_squares[name] + (1 - self.beta2) * sample**2


def carry_into_residual(block):
    """Return hooks for a cut inside a block of GPT-2, where what crosses into its second norm is also its residual."""
    norm_inputs = []  # before the cut's own hook, and after it

    def record(module, inputs):
        norm_inputs.append(inputs[0])

    def correct_residual(module, inputs, output):
        return output + (norm_inputs[1] - norm_inputs[0]).detach()

    return [
        block.ln_2.register_forward_pre_hook(record, prepend=True),
        block.ln_2.register_forward_pre_hook(record),
        block.register_forward_hook(correct_residual),
    ]


def split_evenly(rows, count):
    """Split `rows` into up to `count` micro-batches, leaving out empty ones."""
    micro_batches = []
    for indices in np.array_split(range(len(rows)), count):
        if len(indices):
            micro_batches.append([rows[index] for index in indices])
    return micro_batches


def count_elements(weights):
    return sum(weight.numel() for weight in weights.values())


def detach_all(weights):
    return {name: weight.detach() for name, weight in weights.items()}


def total_norm(tensors):
    return math.hypot(*(tensor.norm().item() for tensor in tensors))
