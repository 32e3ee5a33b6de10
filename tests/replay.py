"""The asynchronous algorithms from their definitions: one process, an unsplit model, and nothing from raypipe.

It goes through the micro-batches one at a time, and keeps the weights and the optimizer of every step.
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


@dataclass
class Segment:
    """The weights that one segment is the first to use, with their optimizer."""

    weights: dict
    optimizer: torch.optim.Optimizer
    clip: float
    means: dict = field(default_factory=lambda: defaultdict(float))

    def step(self, rate, gradients):
        for name, weight in self.weights.items():
            weight.grad = gradients[name].clone() if name in gradients else torch.zeros_like(weight)
        torch.nn.utils.clip_grad_norm_(self.weights.values(), self.clip)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()


class Replay:
    """`cuts` are the modules at which segments begin. Weights are stashed if `stash`, and so on."""

    def __init__(self, settings, rows, stash=False, predict=None, penalty=False, delayed=False, prepare=None):
        self.settings, self.rows, self.task, self.wanted = settings, rows, settings["task"], settings["optimizer"]
        self.stash, self.predict, self.penalty, self.delayed = stash, predict, penalty, delayed
        model = reference.AUTO[self.task].from_pretrained(settings["model"], use_kernels=False)
        self.model = (prepare(model) if prepare else model).to(settings.get("device", "cpu")).train()
        self.losses, self.norms, self.gaps = [], [], []
        self.modules = {name.removeprefix("base_model.model."): each for name, each in self.model.named_modules()}
        self.user = self._segments_of_parameters()
        named = {name: each for name, each in self.model.named_parameters(remove_duplicate=False) if name in self.user}
        first = {id(named[name]): name for name in reversed(self.user)}
        self.key = {name: first[id(each)] for name, each in named.items()}
        total, self.segments = sum(named[name].numel() for name in first.values()), {}
        options = {
            key: value for key, value in self.wanted.items() if key not in ("name", "clip", "schedule", "warmup")
        }
        for index in {self.user[name] for name in first.values()}:
            own = {name: named[name] for name in first.values() if self.user[name] == index}
            clip = (self.wanted["clip"] or math.inf) * (sum(each.numel() for each in own.values()) / total) ** 0.5
            optimizer = reference.OPTIMIZERS[self.wanted["name"]](own.values(), **{"weight_decay": 0} | options)
            self.segments[index] = Segment(own, optimizer, clip)
        kind = self.wanted["schedule"].replace("constant", "constant_with_warmup")
        rates = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)]), self.wanted.get("warmup", 0), settings["steps"])
        self.rates = [self.wanted["lr"] * rates.lr_lambdas[0](step) for step in range(settings["steps"])]
        self._train()

    def _train(self):
        size, agg, replicas = self.settings["batch"], self.settings["agg"], self.settings.get("replicas", 1)
        batches = [self.rows[start : start + size] for start in range(0, len(self.rows), size)]
        for step in range(self.settings["steps"]):
            if step % self.settings["checkpoint"]["every"] == 0:  # the pipeline is empty
                self.history, self.sums = [], defaultdict(dict)
            self.history.append(copy.deepcopy(self.segments))
            batch = batches[step % len(batches)]
            parts = [
                [batch[at] for at in each] for each in np.array_split(range(len(batch)), agg * replicas) if len(each)
            ]
            count, loss, gaps = reference.summed_loss(self.model, batch, self.task)[1], 0.0, []
            totals = [{} for _ in range(replicas)]
            for slot in range((len(self.history) - 1) * agg, len(self.history) * agg):
                for replica, total in enumerate(totals):
                    self.sums[slot, replica] = dict(total)  # what has been summed before this slot
                    if (at := slot % agg * replicas + replica) < len(parts):
                        used = self._forward_weights(slot, replica, step)
                        part_loss, gradients = self._gradients(parts[at], used, count)
                        loss += part_loss
                        gaps += [math.hypot(*((now - used[name]).norm().item() for name, now in self._now().items()))]
                        for name, gradient in gradients.items():
                            total[name] = total.get(name, 0) + self._penalized(name, gradient, used, step, len(parts))
            summed = {name: sum(total.get(name, 0) for total in totals) for name in totals[0]}
            self.losses.append(loss)
            self.norms.append(math.hypot(*(each.norm().item() for each in summed.values())))
            self.gaps.append(np.mean(gaps))
            self._step(step, summed)

    def _forward_weights(self, slot, replica, step):
        agg, used = self.settings["agg"], {}
        for index in self.segments:
            finished = max(0, slot - (len(self.settings["cuts"]) - index))  # backward passes, at this forward pass
            version = max(slot // agg - 1, 0) if self.delayed else finished // agg
            segment = copy.deepcopy(self.history[version][index])
            for ahead, rate in enumerate(self.rates[step - (slot // agg - version) : step] if self.predict else ()):
                segment.step(rate, self.sums[finished, replica] if self.predict == "aggregate" and not ahead else {})
            used |= {name: each.detach() for name, each in segment.weights.items()}
        return used

    def _gradients(self, rows, used, count):
        """The pass back runs each segment on its own weights, from the inputs that the pass forward gave it."""
        seen = []
        with torch.no_grad():
            loss = self._loss(rows, {name: used[key] for name, key in self.key.items()}, lambda x: seen.append(x) or x)
        now, is_later_use = self._now(), {name: self.user[name] > self.user[key] for name, key in self.key.items()}
        back = {name: (used if self.stash or is_later_use[name] else now)[key] for name, key in self.key.items()}
        back = {name: each.detach().requires_grad_() for name, each in back.items()}
        (self._loss(rows, back, lambda x: seen.pop(0) + (x - x.detach())) / count).backward()
        gradients = defaultdict(int)
        for name, each in back.items():
            gradients[self.key[name]] += each.grad
        return loss.item() / count, gradients

    def _loss(self, rows, weights, at_cuts):
        def crossing(tree):
            return tree_map_only(torch.Tensor, lambda x: at_cuts(x) if x.is_floating_point() else x, tree)

        cuts = [self.modules[name] for name in self.settings["cuts"]]
        hooks = [each.register_forward_pre_hook(lambda _, *a: crossing(a), with_kwargs=True) for each in cuts]
        for block in (self.modules[name.removesuffix(".ln_2")] for name in self.settings["cuts"] if "ln_2" in name):
            hooks += _carry_into_residual(block)
        if self.task == "seq2seq":  # the tests cut between the encoder and the decoder's blocks
            hooks.append(self.modules["encoder.final_layer_norm"].register_forward_hook(lambda *a: crossing(a[2])))
        with _reparametrize_module(self.model, weights, tie_weights=False):
            total, _ = reference.summed_loss(self.model, rows, self.task)
        for hook in hooks:
            hook.remove()
        return total

    def _penalized(self, name, gradient, used, step, parts):
        if not self.penalty or step == 0:
            return gradient
        now, mean = self._now()[name], self.segments[self.user[name]].means[name]
        if self.wanted["name"] != "sgd":
            return gradient / (1 + (now - used[name]).abs() / ((mean / (1 - self._beta**step)).sqrt() + self._eps))
        usual = self.wanted["lr"] * ((mean / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8)
        decay = self.wanted.get("weight_decay", 0) * now / parts  # which the optimizer adds again
        return (gradient + decay) / (1 + (now - used[name]).abs() / usual) - decay

    def _step(self, step, gradients):
        for index, segment in self.segments.items():
            segment.step(self.rates[step], gradients)
            for name, weight in segment.weights.items():
                before = self.history[-1][index].weights[name].detach()
                sample = weight.detach() - before
                if self.wanted["name"] == "sgd":
                    plain = weight.grad + self.wanted.get("weight_decay", 0) * before
                    sample = (
                        segment.optimizer.state[weight]["momentum_buffer"] if self.wanted.get("momentum") else plain
                    )
                segment.means[name] = self._beta * segment.means[name] + (1 - self._beta) * sample**2

    @property
    def _beta(self):
        return self.wanted.get("betas", (0.9, 0.999))[1]

    @property
    def _eps(self):
        return self.wanted.get("eps", 1e-8)

    def _now(self):
        return {name: each.detach() for segment in self.segments.values() for name, each in segment.weights.items()}

    def _segments_of_parameters(self):
        """For each trained parameter, under each of its names and in running order, the segment that uses it there."""
        found, passed = {}, set()

        def note(path, module):
            passed.update({path.removeprefix("base_model.model.")} & set(self.settings["cuts"]))
            own = module.named_parameters(path, recurse=False)
            found.update({name: len(passed) for name, each in own if each.requires_grad})

        modules = self.model.named_modules()
        hooks = [each.register_forward_pre_hook(lambda m, _, path=path: note(path, m)) for path, each in modules]
        reference.summed_loss(self.model, self.rows[:1], self.task)
        for hook in hooks:
            hook.remove()
        return found


def _carry_into_residual(block):
    """At a cut inside a block of GPT-2, what crosses into its second norm is also its residual."""
    seen = []
    return [
        block.ln_2.register_forward_pre_hook(lambda _, given: seen.append(given[0]), prepend=True),
        block.ln_2.register_forward_pre_hook(lambda _, given: seen.append(given[0])),
        block.register_forward_hook(lambda *call: call[2] + (seen[1] - seen[0]).detach()),
    ]
