_target_: specloop.reporting.WandbLogger
project: null  # default: WANDB_PROJECT, or specloop
entity: null  # default: WANDB_ENTITY, or your own
name: null  # default: WANDB_NAME, or the overrides
group: null  # default: WANDB_RUN_GROUP, or the sweep's folder
tags: null  # default: WANDB_TAGS
mode: auto  # online if you are logged in, else offline
timeout: 120  # seconds for the upload
upload: []  # beyond figures and settings: text (prompts, answers, the report), weights (a trained head)
