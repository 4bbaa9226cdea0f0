# Choose others as drafter@drafter.first=eagle3, and set their keys as drafter.first.checkpoint=...
defaults:
  - /drafter@first: suffix
  - /drafter@second: token_recycling
  - _self_

_target_: specloop.Merged
