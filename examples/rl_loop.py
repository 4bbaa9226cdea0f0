"""An RL-style loop: sample, take a policy-gradient step, refresh the engine. `suffix` drafts from earlier rollouts.

python examples/rl_loop.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import torch

import specloop

PROMPT = [{"role": "user", "content": "Name three kinds of fruit."}]


def main(name: str, *, rounds: int = 5, samples: int = 8, max_new_tokens: int = 32) -> None:
    target = specloop.Target.from_pretrained(name, dtype="float32")
    model = target.model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    engine = specloop.Engine(target, drafter=specloop.SuffixDecoding(), batch_size=samples)

    for round_number in range(rounds):
        sampling = specloop.Sampling(temperature=1.0, seed=round_number, logprobs=0)
        rollouts = engine.generate([PROMPT] * samples, max_new_tokens=max_new_tokens, sampling=sampling)
        rewards = torch.tensor([rollout.text.count("a") for rollout in rollouts], dtype=torch.float32)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        gap = 0.0  # between the engine's logprobs and the trainer's: it shows that the rollouts are on-policy
        for rollout, advantage in zip(rollouts, advantages.tolist(), strict=True):
            tokens = torch.tensor([*rollout.prompt_ids, *rollout.token_ids], device=target.device)
            start = len(rollout.prompt_ids)
            logits = model(tokens[None]).logits[0, start - 1 : -1]
            logprobs = -torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="none")
            (-advantage * logprobs.mean() / samples).backward()
            gap = max(gap, (logprobs.detach().cpu() - torch.tensor(rollout.logprobs)).abs().max().item())
        optimizer.step()
        optimizer.zero_grad()
        engine.refresh_weights()  # without it, the next call is refused

        accepted = sum(sum(rollout.accepted_per_step) for rollout in rollouts)
        print(f"round {round_number}: reward {rewards.mean():.2f}, {accepted} drafts accepted, logprob gap {gap:.1e}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "tiny")
