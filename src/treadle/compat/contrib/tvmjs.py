"""`tvm.contrib.tvmjs`: the files of weights. There is no runtime for a browser."""

from treadle.runtime import tensor_cache
from treadle.runtime.tensor_cache import dump_tensor_cache, load_tensor_cache

_convert_bf16_to_f32 = tensor_cache.from_bfloat16_bits
_convert_f32_to_bf16 = tensor_cache.to_bfloat16_bits
