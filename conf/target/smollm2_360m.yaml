defaults:
  - pretrained
  - _self_

name: HuggingFaceTB/SmolLM2-360M-Instruct
