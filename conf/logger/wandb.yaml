_target_: specloop.reporting.WandbLogger
project: specloop
entity: null
name: null  # default: the overrides
group: null  # default: the sweep's folder
tags: []
mode: auto  # online if you are logged in, else offline
timeout: 120  # seconds for the upload
