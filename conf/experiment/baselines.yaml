# @package _global_
# Your method and the usual baselines, as one sweep that ends with a table and a figure. See docs/sweeps.md.
method: null  # your method's name in the table; by default its file's, its class's or its drafter's

# Each baseline's overrides. The trees are small, since every node costs time on a CPU.
# The node counts of suffix, token_recycling and eagle3 were the fastest tried on SmolLM2-135M, with bundled prompts.
# Change a key as suffix:tree.nodes=16, and leave a baseline out as baselines.suffix=null.
# A baseline with ??? runs only if that key is given, as in eagle3:drafter.checkpoint=FOLDER.
baselines:
  ngram: [drafter=ngram, tree=chain]
  suffix: [drafter=suffix, tree=best_first, tree.nodes=8, tree.depth=7]
  token_recycling: [drafter=token_recycling, tree=best_first, tree.nodes=4, tree.depth=3]
  draft_model: [drafter=draft_model, "drafter.name=???", tree=chain, tree.depth=3]
  eagle3: [drafter=eagle3, "drafter.checkpoint=???", tree=dynamic, tree.nodes=4, tree.depth=3, tree.top_k=3, tree.keep_above=0.03, tree.expand_above=0.2]
  mtp: [drafter=mtp, "drafter.checkpoint=???", tree=chain, tree.depth=3]
  dflash: [drafter=dflash, "drafter.checkpoint=???", tree=chain]
  dflash2: [drafter=dflash2, "drafter.checkpoint=???", tree=chain]
  dspark: [drafter=dspark, "drafter.checkpoint=???", tree=chain]
  gemma4_assistant: [drafter=gemma4_assistant, "drafter.checkpoint=???", tree=chain, tree.depth=3]

hydra:
  mode: MULTIRUN
