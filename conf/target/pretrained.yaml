_target_: specloop.Target.from_pretrained
name: ???  # a hub id, a folder or a GGUF file
revision: null
device: auto  # cuda if there is one, else cpu
dtype: auto  # float32 on a CPU, the checkpoint's type on a GPU
kv_dtype: auto  # the KV cache's type on a CPU: float32, float16 or bfloat16. auto is dtype, or 16 bits for integer weights
load_format: auto  # dummy: random weights from the config alone
matmul: auto  # on a CPU: native, fbgemm, onednn or torch
compile: false  # torch.compile each decoder layer
trust_remote_code: false
quantization: null  # q8_0 or q4_0 on a CPU; torchao's int8, int4, fp8 or w8a8; or a transformers quantisation config
