path: null  # the bundled prompts; or a file, a save_to_disk folder, or hf://owner/name:config:split
limit: auto  # how many rows to sample. auto is 18 bundled prompts or your whole file; null is every row
categories: null  # keep only these, such as [code, maths], before the limit applies
max_new_tokens: auto  # the output limit per turn, unless a row has its own. auto is 96, or 2048 with eval.metrics
column: null  # the field that holds the prompt, where its name is unusual
chat: null  # false: continue the text as it is, with no chat template
seed: 0  # the seed of the sample that limit takes
system: null  # a system message for the chats that have none
template_kwargs: null  # for the chat template: +data.template_kwargs.enable_thinking=false
row_settings: null  # false: columns such as temperature and regex are data, and not settings
bad_rows: refuse  # skip: leave out and count empty, over-long and unreadable rows
