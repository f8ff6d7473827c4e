"""Against the hyper-connections of transformers' DeepSeek-V4."""

import pytest
import torch
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from megaweave import MegaMhc, MegaMhcHead
from mhc.reference import error, run


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, *((0, 0.1) if parameter.dim() > 1 else (0.5, 0.3)))
    return module


def config(**options):
    torch.manual_seed(0)
    return DeepseekV4Config(hidden_size=48, **options)


@pytest.mark.parametrize(
    "options", [{}, {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.01, "rms_norm_eps": 0.1}]
)
def test_a_hyper_connection_is_reproduced(options):
    stock = randomised(v4.DeepseekV4HyperConnection(config(**options)))
    ours, n = MegaMhc.from_module(stock), stock.hc_mult
    assert (ours.phi, ours.alpha, ours.bias) == (stock.fn, stock.scale, stock.base)

    def through_ours(streams):
        unmixed = (torch.zeros(2, 7, n), torch.eye(n).expand(2, 7, n, n))
        return ours(torch.zeros(2, 7, 48), streams, None, *unmixed)[2:]

    inputs = [torch.randn(2, 7, n, 48, requires_grad=True)]
    for a, b in zip(run(through_ours, stock, inputs), run(stock, stock, inputs), strict=True):
        assert error(a, b) <= 1e-5


class Stub(torch.nn.Linear):
    """Stands in for attention, which returns a pair, or for the MLP."""

    def forward(self, hidden_states, **others):
        result = super().forward(hidden_states).tanh()
        return (result, None) if "cache" in others else result


def test_a_stack_of_decoder_layers_and_the_head_are_reproduced():
    settings = config(num_hidden_layers=2)
    with torch.device("meta"):
        layers = [v4.DeepseekV4DecoderLayer(settings, index) for index in range(2)]
    for layer in layers:
        layer.self_attn, layer.mlp = Stub(48, 48), Stub(48, 48)
    head, norm = v4.DeepseekV4HyperHead(settings), v4.DeepseekV4RMSNorm(48, settings.rms_norm_eps)
    stock = randomised(torch.nn.ModuleList([*layers, head, norm]).to_empty(device="cpu"))

    def through_stock(x):
        streams = x.unsqueeze(2).expand(-1, -1, 4, -1).contiguous()
        for layer in layers:
            streams = layer(streams)
        return norm(head(streams))

    def through_ours(x):
        state = ()
        for layer in layers:
            *state, x = MegaMhc.from_module(layer.attn_hc, layer.input_layernorm)(x, *state)
            x = layer.self_attn(x)
            *state, x = MegaMhc.from_module(layer.ffn_hc, layer.post_attention_layernorm)(x, *state)
            x = layer.mlp(x)
        return MegaMhcHead.from_module(head, norm)(x, *state)

    inputs = [torch.randn(2, 7, 48, requires_grad=True)]
    ours, theirs = run(through_ours, stock, inputs), run(through_stock, stock, inputs)
    for a, b in zip(ours, theirs, strict=True):
        assert error(a, b) <= 1e-5


def test_other_modules_are_refused_by_name():
    class Changed(v4.DeepseekV4HyperConnection):
        def forward(self, streams):
            return super().forward(2 * streams)

    stock = v4.DeepseekV4HyperConnection(config())
    with pytest.raises(TypeError, match="must be a DeepseekV4HyperConnection, not Changed"):
        MegaMhc.from_module(Changed(config()))
    with pytest.raises(TypeError, match="DeepseekV4HyperHead, not DeepseekV4HyperConnection"):
        MegaMhcHead.from_module(stock)
    with pytest.raises(TypeError, match="norm must be a DeepseekV4RMSNorm, not LayerNorm"):
        MegaMhc.from_module(stock, torch.nn.LayerNorm(48))
    with pytest.raises(ValueError, match="norm has an epsilon of 0.5"):
        MegaMhc.from_module(stock, v4.DeepseekV4RMSNorm(48, 0.5))


@pytest.mark.parametrize("path", ["", "input_norm", "norm"])
def test_hooks_and_later_changes_are_refused_by_name(path):
    stock, norm = v4.DeepseekV4HyperConnection(config()), v4.DeepseekV4RMSNorm(48)
    norm.variance_epsilon = stock.input_norm.variance_epsilon
    boundary, x = MegaMhc.from_module(stock, norm), torch.ones(1, 48)
    part, owner = (norm, norm) if path == "norm" else (stock.get_submodule(path), stock)
    with part.register_forward_pre_hook(lambda *_: None):
        for refused in (lambda: MegaMhc.from_module(stock, norm), lambda: boundary(x)):
            with pytest.raises(ValueError, match=f"{type(owner).__name__}: .* a hook"):
                refused()
    stock.hc_sinkhorn_iters += 1
    with pytest.raises(ValueError, match="hc_sinkhorn_iters has changed"):
        boundary(x)
