_target_: specloop.SuffixDecoding
max_depth: 24  # the most tokens in a match plus its draft
max_spec_factor: 1.0  # a match of m tokens drafts at most factor * m + offset
max_spec_offset: 0.0
min_token_prob: 0.1
max_cached_tokens: 1000000  # how many tokens of earlier outputs are kept; 0 uses only the request's own text
