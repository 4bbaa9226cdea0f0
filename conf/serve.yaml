defaults:
  - config  # the main job's groups and overrides
  - _self_
  - override sampling: served

serve:
  host: 127.0.0.1
  port: 8000  # 0 picks a free port
  name: null  # the model name that clients request; by default the target's name
  api_key: null  # by default $SPECLOOP_API_KEY, which other users of the machine cannot see; '' allows any client
  max_new_tokens: ${data.max_new_tokens}  # the default output limit; null is the model's, or the rest of the context
  max_requests: 8192  # running plus waiting requests; any more get status 429
  max_memory: 1000000000  # the estimated bytes of all requests and unsent answers; past it, status 429
  max_bytes: 1000000  # the largest request body
  share_drafter_memory: false  # true lets a drafter that remembers use one client's text for another
  share_prefix_cache: false  # true shares cached prefixes among requests without a cache_salt
  record: null  # a .jsonl file that gets each prompt, for data.path
  save_drafter: null  # with train.online=true, a folder that gets the adapted drafter when the server stops

engine:
  batch_size: 16

data:
  max_new_tokens: null  # the evaluation's default limit does not apply to the server

hydra:
  output_subdir: null  # it would hold the API key
  run:
    dir: .
  job_logging:
    root:
      handlers: [console]
    handlers:
      file:
        delay: true
  help:
    app_name: specloop.serve
    header: Serve a speculative engine behind OpenAI's completions and chat completions routes.
