"""An MoE layer's seeded inputs, its results in float64, and the promised comparison."""

import dataclasses
import math

import torch
from torch.nn import functional

import megaweave

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
PARAMETERS = ("gate_up", "down", "gate_up_bias", "down_bias")
DIFFERENTIABLE = ("x", "weights", *PARAMETERS)


@dataclasses.dataclass(frozen=True)
class Layer:
    hidden: int = 24
    intermediate: int = 10
    experts: int = 5
    top_k: int = 2
    tokens: int = 17
    activation: str = "swiglu"
    limit: float | None = None
    alpha: float | None = None
    up_limit: float | None = None
    layout: str = "out_in"
    interleaved: bool = False
    biased: bool = False
    dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype | None = None
    routing_dtype: torch.dtype = torch.float32
    ids_dtype: torch.dtype = torch.int64
    scale: float = 1.0
    seed: int = 0

    def module(self, **options):
        defaults = {
            "activation": self.activation,
            "swiglu_limit": self.limit,
            "swiglu_alpha": self.alpha,
            "swiglu_up_limit": self.up_limit,
            "layout": self.layout,
            "interleaved": self.interleaved,
        }
        sizes = (self.hidden, self.intermediate, self.experts, self.top_k)
        return megaweave.MegaMoeExperts(*sizes, **(defaults | options))

    def inputs(self):
        """A dict of tensors for all tokens and experts. Some ids are masked, and some repeated."""
        generator = torch.Generator().manual_seed(self.seed)
        weight_dtype = self.weight_dtype or self.dtype
        wide = self.intermediate * (1 if self.activation == "relu2" else 2)

        def normal(dtype, scale, *shape):
            return (torch.randn(shape, generator=generator) * scale).to(dtype)

        def matrix(outputs, inputs):
            shape = (outputs, inputs) if self.layout == "out_in" else (inputs, outputs)
            return normal(weight_dtype, inputs**-0.5, self.experts, *shape)

        slots = (self.tokens, self.top_k)
        ids = torch.randint(self.experts, slots, generator=generator, dtype=self.ids_dtype)
        tensors = {
            "x": normal(self.dtype, self.scale, self.tokens, self.hidden),
            "dy": normal(self.dtype, 1, self.tokens, self.hidden),
            "ids": ids.masked_fill(torch.rand(slots, generator=generator) < 0.1, -1),
            "weights": normal(self.routing_dtype, 0.5, *slots),
            "gate_up": matrix(wide, self.hidden),
            "down": matrix(self.hidden, self.intermediate),
        }
        if self.biased:
            tensors["gate_up_bias"] = normal(weight_dtype, 0.5, self.experts, wide)
            tensors["down_bias"] = normal(weight_dtype, 0.5, self.experts, self.hidden)
        return tensors

    def _activate(self, values):
        if self.activation == "relu2":
            return values.relu().square()
        g, u = (values[:, ::2], values[:, 1::2]) if self.interleaved else values.chunk(2, dim=1)
        limit = self.limit or (7.0 if self.activation == "gpt_oss" else math.inf)
        low_g, low_u = g.clamp(max=limit), u.clamp(-limit, limit)
        up_limit = self.up_limit or limit
        return {
            "swiglu": lambda: functional.silu(low_g) * low_u,
            "swiglu_clamp_after": lambda: functional.silu(g).clamp(max=limit) * low_u,
            "gpt_oss": lambda: low_g * ((self.alpha or 1.702) * low_g).sigmoid() * (low_u + 1),
            "geglu": lambda: functional.gelu(g, approximate="tanh") * u,
            "geglu_erf": lambda: functional.gelu(g) * u,
            "swiglu_softcap": lambda: (
                limit * (g / limit).tanh() * g.sigmoid() * up_limit * (u / up_limit).tanh()
            ),
        }[self.activation]()

    def _linear(self, tensors, name, expert, rows):
        weight = tensors[name][expert]
        product = rows @ (weight.T if self.layout == "out_in" else weight)
        return product + tensors[name + "_bias"][expert] if self.biased else product

    def _activate_magnitudes(self, values, magnitudes):
        """The activation's size, and what the sizes of its inputs' terms add through its slopes."""
        values = values.detach().requires_grad_()
        activated = self._activate(values)
        spread = torch.autograd.grad(activated.sum(), values)[0].abs() * magnitudes
        if self.activation != "relu2":
            halves = ((-1, 2), 2) if self.interleaved else ((2, -1), 1)
            spread = spread.unflatten(1, halves[0]).sum(halves[1])
        return activated.detach().abs() + spread

    def forward(self, tensors, signed=None):
        """The layer in plain torch. Given the `signed` inputs, `tensors` are their magnitudes."""
        y = torch.zeros_like(tensors["x"])
        for expert in range(self.experts):
            token, slot = torch.where((signed or tensors)["ids"] == expert)
            values = self._linear(tensors, "gate_up", expert, tensors["x"][token])
            if signed:
                true_values = self._linear(signed, "gate_up", expert, signed["x"][token])
                activated = self._activate_magnitudes(true_values, values)
            else:
                activated = self._activate(values)
            out = self._linear(tensors, "down", expert, activated)
            y = y.index_add(0, token, out * tensors["weights"][token, slot, None])
        return y

    def reference(self, tensors):
        return results(self.forward, widened(tensors))

    def check(self, got, tensors=None):
        """Each of the results in `got` keeps the promise."""
        tensors = widened(tensors or self.inputs())
        wanted = self.reference(tensors)
        for name, result in got.items():
            assert result.shape == wanted[name].shape, name
            size = wanted[name].norm()
            # Only few terms can cancel by chance.
            if min(self.hidden, self.intermediate) < 4 or wanted[name].count_nonzero() < 16:
                magnitudes = {key: tensor.abs() for key, tensor in tensors.items()}
                size = results(lambda each: self.forward(each, tensors), magnitudes)[name].norm()
            dtype = self.dtype if result.dtype == torch.float64 else result.dtype
            allowed = max(TOLERANCE[self.dtype], TOLERANCE[dtype]) * size
            denormal = torch.finfo(dtype).tiny * torch.finfo(dtype).eps * result.numel() ** 0.5
            error = (result.double() - wanted[name]).norm()
            assert error <= allowed + denormal, f"{name} errs by {error / size:.3g}"


def widened(tensors):
    return {name: t if name == "ids" else t.detach().double() for name, t in tensors.items()}


def leaves(tensors, names=DIFFERENTIABLE):
    """The same memory, with gradients wanted for `names`."""
    return {name: t.detach().requires_grad_(name in names) for name, t in tensors.items()}


def call(module, tensors, **options):
    if "down_bias" in tensors:
        options["expert_biases"] = (tensors["gate_up_bias"], tensors["down_bias"])
    weights = (tensors["gate_up"], tensors["down"])
    return module(
        tensors["x"], tensors["ids"], tensors["weights"], expert_weights=weights, **options
    )


def local(tensor):
    """What this rank holds of it."""
    return tensor.to_local() if isinstance(tensor, megaweave.ExpertShard) else tensor


def gradients(tensors):
    return {name: t.grad for name, t in tensors.items() if t.requires_grad}


def results(function, tensors, names=DIFFERENTIABLE):
    """y of a module or of a function of the dict, and the gradients under their inputs' names."""
    tensors = leaves(tensors, names)
    y = call(function, tensors) if isinstance(function, torch.nn.Module) else function(tensors)
    y.backward(tensors["dy"])
    return {"y": y.detach(), **gradients(tensors)}


def share(tensors, tokens, experts):
    """A rank's part of inputs or results, for a slice of the tokens and a range of the experts."""
    experts = slice(experts.start, experts.stop)
    return {name: t[experts if name in PARAMETERS else tokens] for name, t in tensors.items()}


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        torch.testing.assert_close(got[name], wanted[name], rtol=0, atol=0, msg=f"{name} differs")
