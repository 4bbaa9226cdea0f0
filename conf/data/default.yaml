path: null  # the bundled prompts; or a file, a save_to_disk folder, or hf://owner/name:config:split
limit: auto  # 18 of the bundled prompts, or all of your file's; null is always all
categories: null  # [code, maths] keeps these alone, before the limit
max_new_tokens: auto  # where a row has no limit of its own: 96, or 2048 with eval.metrics
column: null  # the field that holds the prompt, where its name is unusual
chat: null  # false: continue the text as it is, with no chat template
seed: 0  # which prompts a limit keeps
system: null  # a system message for the chats that have none
template_kwargs: null  # for the chat template: +data.template_kwargs.enable_thinking=false
row_settings: null  # false: columns such as temperature and regex are data, and not settings
bad_rows: refuse  # skip: leave out and count empty, over-long and unreadable rows
