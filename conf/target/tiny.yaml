defaults:
  - pretrained
  - _self_

name: tiny
