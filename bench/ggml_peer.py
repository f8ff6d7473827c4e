"""ggml's forward pass, as llama.cpp builds it: `mul_mat_id` and a fused SwiGLU in one graph."""

from __future__ import annotations

import ctypes
import platform

import torch  # isort: skip (first, so that ggml shares its OpenMP runtime)
import ggml
from torch import Tensor

from workload import GPT_OSS_ALPHA, GPT_OSS_LIMIT, Call, Shape

KINDS = {
    torch.float32: ggml.GGML_TYPE_F32,
    torch.bfloat16: ggml.GGML_TYPE_BF16,
    torch.float16: ggml.GGML_TYPE_F16,
}


def describe() -> str:
    """Refuses a build that leaves the CPU's vector units idle, since that is no fair peer."""
    capability = torch.backends.cpu.get_cpu_capability()
    built = [
        name
        for name in ("avx2", "fma", "avx512", "neon")
        if getattr(ggml, f"ggml_cpu_has_{name}")()
    ]
    needed = "neon" if platform.machine() == "aarch64" else capability.lower()
    if needed in ("avx2", "avx512", "neon") and needed not in built:
        raise SystemExit(f"ggml was built without {needed}; build ggml-python from source")
    return f"ggml {ggml.ggml_version().decode()} ({', '.join(built)})"


class Ggml:
    """Its weights are out-in and not interleaved. Its activations and biases are fp32."""

    name = "ggml"

    def __init__(self, shape: Shape, dtype: torch.dtype | str, tokens: int) -> None:
        H, I, E, K, T = shape.hidden, shape.intermediate, shape.experts, shape.top_k, tokens
        kind = KINDS.get(dtype) if dtype in KINDS else getattr(ggml, f"GGML_TYPE_{dtype.upper()}")
        self.context = context = ggml.ggml_init(ggml.ggml_init_params(4 << 20, None, True))
        self.weights = (
            ggml.ggml_new_tensor_3d(context, kind, H, 2 * I, E),
            ggml.ggml_new_tensor_3d(context, kind, I, H, E),
        )
        self.biases = [
            ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, outputs, E)
            for outputs in ((2 * I, H) if shape.is_gpt_oss else ())
        ]
        self.wide_biases: dict[int, Tensor] = {}
        self.x = ggml.ggml_new_tensor_3d(context, ggml.GGML_TYPE_F32, H, 1, T)
        self.ids = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_I32, K, T)
        self.routing = ggml.ggml_new_tensor_3d(context, ggml.GGML_TYPE_F32, 1, K, T)
        self.inputs = (torch.empty(T, H), torch.empty(T, K, dtype=torch.int32), torch.empty(T, K))
        for tensor, memory in zip((self.x, self.ids, self.routing), self.inputs, strict=True):
            tensor.contents.data = memory.data_ptr()
        # The allocator leaves alone what already has an address. Each call sets the real one.
        for tensor in (*self.weights, *self.biases):
            tensor.contents.data = self.inputs[0].data_ptr()

        pre = ggml.ggml_mul_mat_id(context, self.weights[0], self.x, self.ids)
        if shape.is_gpt_oss:
            pre = ggml.ggml_add_id(context, pre, self.biases[0], self.ids)
            inner = ggml.ggml_swiglu_oai(context, pre, None, GPT_OSS_ALPHA, GPT_OSS_LIMIT)
        else:
            inner = ggml.ggml_swiglu(context, pre)
        rows = ggml.ggml_mul_mat_id(context, self.weights[1], inner, self.ids)
        if shape.is_gpt_oss:
            rows = ggml.ggml_add_id(context, rows, self.biases[1], self.ids)
        rows = ggml.ggml_mul(context, rows, self.routing)
        y, *others = (
            ggml.ggml_view_2d(context, rows, H, T, 4 * H * K, 4 * H * k) for k in range(K)
        )
        for slot in others:
            y = ggml.ggml_add(context, y, slot)
        self.graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(self.graph, y)

        self.backend = ggml.ggml_backend_cpu_init()
        ggml.ggml_backend_cpu_set_n_threads(self.backend, torch.get_num_threads())
        # The binding declares this result wrongly, which cuts the pointer short.
        ggml.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
        self.allocator = ggml.ggml_gallocr_new(ggml.ggml_backend_cpu_buffer_type())
        if not ggml.ggml_gallocr_alloc_graph(self.allocator, self.graph):
            raise MemoryError("ggml could not allocate its graph")
        memory = (ctypes.c_float * (T * H)).from_address(y.contents.data)
        self.y = torch.frombuffer(memory, dtype=torch.float32).view(T, H)

    def __call__(self, call: Call) -> tuple[Tensor, ...]:
        for tensor, weight in zip(self.weights, call.layer.weights[:2], strict=True):
            tensor.contents.data = getattr(weight, "blocks", weight).data_ptr()
        for tensor, bias in zip(self.biases, call.layer.weights[2:], strict=True):
            if bias.data_ptr() not in self.wide_biases:
                self.wide_biases[bias.data_ptr()] = bias.float()
            tensor.contents.data = self.wide_biases[bias.data_ptr()].data_ptr()
        for memory, given in zip(self.inputs, (call.x, call.ids, call.routing), strict=True):
            memory.copy_(given)
        if ggml.ggml_backend_graph_compute(self.backend, self.graph) != ggml.GGML_STATUS_SUCCESS:
            raise RuntimeError("ggml failed")
        return (self.y,)

    def __del__(self) -> None:
        ggml.ggml_gallocr_free(self.allocator)
        ggml.ggml_backend_free(self.backend)
        ggml.ggml_free(self.context)
