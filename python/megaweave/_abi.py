"""The C interface's structs and constants, for the graph and all the modules.

A test compares each with the headers. A field whose name is a keyword ends in an underscore.
"""

import ctypes
import enum
import struct
from collections.abc import Iterator
from ctypes import c_char_p as text
from ctypes import c_double, c_float, c_int, c_int64, c_size_t, c_uint
from ctypes import c_void_p as pointer
from typing import Any

STRUCTS: list[Any] = []


class _Sized(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


def _plain(name: str, /, **fields: Any) -> Any:
    base = _Sized if "size" in fields else ctypes.Structure
    STRUCTS.append(type(name, (base,), {"_fields_": list(fields.items())}))
    return STRUCTS[-1]


def _sized(name: str, /, **fields: Any) -> Any:
    """It begins with its own size, which is filled in."""
    return _plain(name, size=c_size_t, **fields)


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


def _leaves(kind: Any, path: str, offset: int) -> Iterator[tuple[str, int, Any]]:
    if not issubclass(kind, ctypes.Structure):
        yield path, offset, kind
        return
    for name, inner, *_ in kind._fields_:
        yield from _leaves(inner, f"{path}{name}.", offset + getattr(kind, name).offset)


def packer(kind: Any, zeros: str = "") -> struct.Struct:
    """Packs the struct from its scalars in order, several times as fast as ctypes does. Fields
    whose path holds one of the words in `zeros`, such as "weight.stride", take no value."""
    codes, end = [], 0
    for path, offset, leaf in _leaves(kind, ".", 0):
        if not any(f".{word}." in path for word in zeros.split()):
            codes.append(f"{offset - end}x{'P' if leaf is text else leaf._type_}")
            end = offset + ctypes.sizeof(leaf)
    return struct.Struct(f"{''.join(codes)}{ctypes.sizeof(kind) - end}x")


class Role(enum.IntEnum):
    SCRATCH = 0
    INPUT = 1
    OUTPUT = 2
    WEIGHT = 4
    GRADIENT = 5


class Dtype(enum.IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT32 = 3
    INT64 = 4
    BYTE = 5
    E8M0 = 6
    ANY_DTYPE = 255


class AccessMode(enum.IntEnum):
    READ = 0
    WRITE = 1
    UPDATE = 2


class Span(enum.IntEnum):
    OWN = 0
    ALL = 1


class ElementwiseOp(enum.IntEnum):
    COPY = 0
    ADD = 1
    MULTIPLY = 2
    ACTIVATE = 3


CACHE_PAGE = 32
SLICE_GRAIN = 16

# In the order of their C enums.
ACTIVATIONS = (
    "swiglu",
    "swiglu_clamp_after",
    "gpt_oss",
    "geglu",
    "relu2",
    "swiglu_softcap",
    "geglu_erf",
)
PRECISIONS = (None, "fp32", "int8", "bf16")
LAYOUTS = ("out_in", "in_out")
SCORINGS = ("sqrtsoftplus", "softmax", "sigmoid")
GROUP_SCORES = ("top2", "max")
NORMALIZATIONS = ("several", "always", "never")

# fmt: off
View = _plain("mw_view", data=pointer, dtype=c_int, **_all(c_int64, "rows columns stride"))
Strides = _plain("mw_strides", **_all(c_int64, "expert output input"))
Scales = _plain("mw_scales", data=pointer, dtype=c_int, block_outputs=c_int64,
                block_inputs=c_int64, strides=Strides)
Weight = _plain("mw_weight", data=pointer, dtype=c_int, strides=Strides, layout=c_int,
                scales=Scales)
FormatTraits = _plain("mw_format_traits", dtype=c_int, **_all(c_int64, "block block_bytes group"),
                      has_scales=c_int)
Activation = _plain("mw_activation", kind=c_int, **_all(c_float, "limit alpha up_limit"))
Team = _plain("mw_team", run=pointer, context=pointer)
Cancel = _plain("mw_cancel", poll=pointer, context=pointer)
LaunchOptions = _sized("mw_launch_options", workers=c_int, team=Team, cancel=Cancel, checked=c_int,
                       shuffle=c_uint, stream=pointer)
WorkspaceStats = _sized("mw_workspace_stats", **_all(
    c_int64, "launches growths private_bytes symmetric_bytes saved_bytes sent_bytes"))

ShmemOptions = _sized("mw_shmem_options", timeout=c_double, cancel=Cancel, heap_limit=c_size_t)
ShmemState = _sized("mw_shmem_state", timeout=c_double,
                    **_all(c_int64, "heap_limit heap_bytes blocks"), broken=c_int)
ShmemBlock = _plain("mw_shmem_block", address=pointer, bytes=c_size_t)

Choose, Warn = ctypes.CFUNCTYPE(c_int, pointer, c_int64), ctypes.CFUNCTYPE(None, pointer, text)
SessionOptions = _sized("mw_session_options",
                        **_all(c_int64, "wait warmup active repeat skip_first"), schedule=Choose,
                        on_trace_ready=pointer, on_warning=Warn, context=pointer,
                        **_all(c_int, "has_rank rank"))
SessionStats = _sized("mw_session_stats", **_all(c_int64, "step windows launches dropped"))
ProfilerOptions = _sized("mw_profiler_options", **_all(c_int64, "slots max_records"))
DUMP_FILTERS = ("kernels", "directions", "ranks", "stages", "tensors", "io", "tasks", "owners")
DumperOptions = _sized("mw_dumper_options", folder=text, level=c_int,
                       **dict.fromkeys(DUMP_FILTERS, ctypes.POINTER(text)),
                       **_all(c_int64, "memory_budget max_tensor_bytes"))

TensorSpec = _sized("mw_tensor_spec", name=text, role=c_int, dtype=c_int, rows=c_int64,
                    columns=c_int64, capacity=text, like=c_int,
                    **_all(c_int64, "factor parts grain"),
                    **_all(c_int, "bounds scattered optional symmetric expected across"),
                    experts=c_int64, sharded=c_int, gathered=c_int)
Access = _plain("mw_access", **_all(c_int, "tensor mode span"), tile_columns=c_int64,
                row_axis=c_int, column_axis=c_int)
StageSpec = _sized("mw_stage_spec", name=text, task=text, task_class=c_int, params=text,
                   params_bytes=c_size_t, accesses=ctypes.POINTER(Access), access_count=c_int,
                   groups=c_int64, tiles=c_int64, tile_table=c_int, tile_column=c_int64,
                   own_regions=c_int, scratch_bytes=c_int64, background=c_int, owner=text,
                   first_owner=c_int64, cut=c_int)
Argument = _plain("mw_argument", tensor=c_int, view=View, weight=ctypes.POINTER(Weight),
                  accumulate=c_int)
Call = _sized("mw_call", arguments=ctypes.POINTER(Argument), argument_count=c_int, options=text,
              terms=text, saved=pointer, saved_tag=c_int64, refusal=c_int, wave_tensor=c_int,
              wave_rows=c_int64)

GateOptions = _sized("mw_gate_options",
                     **_all(c_int64, "hidden_size experts top_k groups top_groups"),
                     **_all(c_int, "group_score scoring normalize"), scaling=c_float, name=text,
                     epsilon=c_double)
DenseParameter = _plain("mw_dense_parameter", data=pointer, dtype=c_int, stride=c_int64)
DenseGradient = _plain("mw_dense_gradient", data=pointer, dtype=c_int, accumulate=c_int)
GateInputs = _sized("mw_gate_inputs", tokens=c_int64, x=pointer, x_stride=c_int64, dtype=c_int,
                    weight=DenseParameter, logit_bias=DenseParameter,
                    **_all(pointer, "bias bias_vl image_mask"))
GateRouting = _plain("mw_gate_routing", **_all(pointer, "logits weights ids"))
GateGradients = _sized("mw_gate_gradients", wanted=c_uint, x=pointer, weight=DenseGradient,
                       logit_bias=DenseGradient)

_ROUTED = "gate_up down gate_up_bias down_bias"
_FACTORS = "gate_up_a gate_up_b down_a down_b"
_SHARED = "shared_gate_proj shared_up_proj shared_down_proj shared_gate"
_SIZES = _all(c_int64, "hidden_size intermediate_size experts top_k")
MoeOptions = _sized("mw_moe_options", name=text, **_SIZES, activation=Activation, interleaved=c_int,
                    wave_tokens=c_int64, separate_up=c_int, precision=c_int,
                    adapter_ranks=c_int64 * 2)
MoeInputs = _sized("mw_moe_inputs", tokens=c_int64, x=pointer, x_stride=c_int64, ids=pointer,
                   routing_weights=pointer, **_all(c_int, "dtype ids_dtype routing_dtype layout"),
                   **_all(Weight, _ROUTED), recompute=c_int, up=Weight, up_bias=Weight,
                   **_all(Weight, _FACTORS))
MoeGradient = _plain("mw_moe_gradient", data=pointer, dtype=c_int, accumulate=c_int,
                     strides=Strides)
MoeGradients = _sized("mw_moe_gradients", wanted=c_uint, x=pointer, routing_weights=pointer,
                      **_all(MoeGradient, f"{_ROUTED} up up_bias {_FACTORS}"))
BlockOptions = _sized("mw_block_options", name=text, **_SIZES, shared_size=c_int64,
                      activation=Activation, interleaved=c_int, shared_gate=c_int,
                      gate=ctypes.POINTER(GateOptions), wave_tokens=c_int64)
BlockExperts = _sized("mw_block_experts", layout=c_int, recompute=c_int, **_all(Weight, _ROUTED),
                      **_all(DenseParameter, _SHARED), routing_given=c_int)
BlockGradients = _sized("mw_block_gradients", wanted=c_uint, x=pointer,
                        **_all(DenseGradient, "gate_weight logit_bias"),
                        **_all(MoeGradient, _ROUTED), **_all(DenseGradient, _SHARED),
                        routing_weights=pointer)

_STATE = "residual pre post mix"
MhcOptions = _sized("mw_mhc_options", **_all(c_int64, "hidden_size streams sinkhorn_rounds"),
                    epsilon=c_float, norm_epsilon=c_float, unshifted=c_int, last=c_int, name=text)
MhcParameter = _plain("mw_mhc_parameter", data=pointer, dtype=c_int)
MhcInputs = _sized("mw_mhc_inputs", tokens=c_int64, dtype=c_int, first=c_int,
                   **_all(pointer, f"block_output {_STATE}"),
                   **_all(MhcParameter, "phi alpha bias norm_weight"))
MhcOutputs = _sized("mw_mhc_outputs", **_all(pointer, f"{_STATE} block_input saved"))
MhcGradients = _sized("mw_mhc_gradients",
                      **_all(pointer, f"block_output {_STATE} phi alpha bias norm_weight"))

LinearSpec = _sized("mw_linear_spec", name=text, **_all(c_int, "in_ weight bias out transposed"),
                    activation=ctypes.POINTER(Activation),
                    **_all(c_int, "interleaved up_weight up_bias pre_activation"), scale=c_float,
                    **_all(c_int, "row_logits addend background precision"),
                    sliced_columns=c_int64)
LinearGradientSpec = _sized("mw_linear_gradient_spec", name=text,
                            **_all(c_int, "in_ dy weight bias"))
NormSpec = _sized("mw_norm_spec", name=text, **_all(c_int, "in_ weight bias out"), epsilon=c_float,
                  centred=c_int)
ElementwiseSpec = _sized("mw_elementwise_spec", name=text, **_all(c_int, "op a b out"),
                         activation=Activation)
RouterSpec = _sized("mw_router_spec", name=text, options=ctypes.POINTER(GateOptions), **_all(
    c_int, "x weight logit_bias bias bias_vl image_mask logits weights ids logit_addend"))
RouterOutputs = _plain("mw_router_outputs", **_all(c_int, "logits weights ids"))
LowRank = _plain("mw_low_rank", a=c_int, b=c_int, scale=c_float)
ExpertsSpec = _sized("mw_experts_spec", name=text,
                     **_all(c_int, f"x ids weights {_ROUTED} up up_bias"), activation=Activation,
                     **_all(c_int, "interleaved addend out precision"), adapters=LowRank * 2,
                     sliced=c_int)
MhcState = _plain("mw_mhc_state", **_all(c_int, _STATE))
MhcSpec = _sized("mw_mhc_spec", name=text, options=ctypes.POINTER(MhcOptions), block_output=c_int,
                 state=MhcState, **_all(c_int, "phi alpha bias norm_weight"), new_state=MhcState,
                 block_input=c_int)
MhcNodeOutputs = _plain("mw_mhc_node_outputs", state=MhcState, block_input=c_int)
EmbeddingSpec = _sized("mw_embedding_spec", name=text, ids=c_int, table=c_int, scale=c_float,
                       sliced_rows=c_int64)
Slice = _plain("mw_slice", first=c_int64, count=c_int64)
AnglesSpec = _sized("mw_angles_spec", name=text, positions=c_int, frequencies=c_int, scale=c_float)
RopeSpec = _sized("mw_rope_spec", name=text, in_=c_int, angles=c_int, head_size=c_int64,
                  first=c_int64, interleaved=c_int, norm_weight=c_int, epsilon=c_float,
                  limit=c_float)
AttentionSpec = _sized("mw_attention_spec", name=text,
                       **_all(c_int, "queries keys values slots cache"), heads=c_int64,
                       key_heads=c_int64, scale=c_float, window=c_int64,
                       **_all(c_int, "sinks latent_weight precision"))
# fmt: on


def encode(name: str) -> bytes:
    return name.encode(errors="backslashreplace")
