defaults:
  - optimizer: muon
  - schedule: linear
  - _self_

enabled: auto  # auto trains a drafter that has no weights; true also fine-tunes a loaded one
online: false  # true: the drafter also learns from the requests that it is evaluated on, or serves
epochs: 3
max_steps: null  # training ends after this many steps, if the epochs have not ended first
batch_size: 8  # texts per forward pass
accumulation: 1  # forward passes per optimiser step
loss: soft_ce  # or lk_log, lk_hybrid, ce_l1, or file.py:name
temperature: 1.0  # applied to the target's distribution in the loss
precision: auto  # bf16 (mixed) where the device has it, else full
clip: 1.0
validations: 1  # validations per epoch; 0 keeps the last weights
seed: 0

updates:  # these keys apply with online=true
  interval: 4  # finished requests between two updates
  reuse: 2  # texts learned per new text; the extra texts come from the buffer
  batch_size: 4  # texts in one optimiser step
  lr_factor: 0.1  # the constant learning rate, as a share of optimizer.lr
  buffer_tokens: 32768  # the buffer keeps the hidden states of this many recent tokens
  max_length: 2048  # a longer text is truncated in the buffer
  adapt_vocabulary: true  # swap served tokens into a head's reduced vocabulary

data:
  path: null  # a prompt file. Default: the bundled training prompts
  limit: null
  column: null
  chat: null
  seed: 0
  system: null
  template_kwargs: null
  row_settings: null
  bad_rows: refuse
  answers: target  # given: learn the assistant messages in the file
  temperature: 0.0  # the temperature at which the target answers
  max_new_tokens: 128
  max_length: 2048
  held_out: 64
  batch_size: 64  # requests in flight while the target answers
  features: auto  # disk stores hidden states; recompute computes them each epoch; auto stores them if they fit
