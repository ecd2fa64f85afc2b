"""The kernels that take any leading dimensions."""

NORMS = [f"{kind}_norm{suffix}" for kind in ("modulated", "residual") for suffix in ("", "_fp8", "_int8")]
LINEARS = ["linear_gelu", "fused_linear", "fp8_linear", "fp8_linear_quantize", "int8_linear", "int4_linear"]
ROW_OPS = {*NORMS, *LINEARS, "rms_norm", "swiglu", "quantize", "quantize_int8"}
