"""A training loop: the pool samples rollouts, numpy takes a policy-gradient step, and the pool gets the new weights.

python train.py ../model/tiny/tiny.safetensors 8

It rewards the letter `e`, and trains only the head, whose gradient needs no more than the last hidden vectors. The
server's default model must have the same vocabulary, and its coordinator must see this machine's files. A server with
keys needs its admin key in SKEIN_API_KEY.
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
import skein
from numpy.typing import NDArray

PROMPT, ROLLOUTS, TOKENS, LEARNING_RATE = "It was ", 32, 6, 0.3
Floats = NDArray[np.float64]

weights, steps = safetensors.numpy.load_file(sys.argv[1]), int(sys.argv[2])
head = weights["head.weight"].astype(np.float64)


def head_inputs(client: skein.Client, rollouts: list[skein.Reply]) -> Floats:
    """What the head was given for each sampled token."""
    contexts = []
    for rollout in rollouts:
        sampled = [sample.id for sample in rollout.samples]
        contexts += [rollout.prompt_token_ids + sampled[:place] for place in range(len(sampled))]
    hidden = np.array(client.embed(contexts, model="policy"))
    normed = (hidden - hidden.mean(1, keepdims=True)) / np.sqrt(hidden.var(1, keepdims=True) + 1e-5)
    return np.asarray(normed * weights["ln_out.weight"] + weights["ln_out.bias"])


def log_softmax(logits: Floats) -> Floats:
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


with skein.Client() as client:
    prompt, [wanted] = client.tokenize(PROMPT), client.tokenize("e")
    for step in range(steps):
        # A file that is being served must not change, so each step writes its own.
        weights["head.weight"] = head.astype(np.float16)
        file = Path(f"policy-{step}.safetensors").resolve()
        safetensors.numpy.save_file(weights, file)
        client.load_model(
            "policy", file, slots=ROLLOUTS, temperature=1, top_p=1, presence_penalty=0, frequency_penalty=0
        )

        first = client.generate(prompt, model="policy", n=ROLLOUTS, max_tokens=TOKENS, seed=step, return_token_ids=True)
        rollouts = [first, *first.others]
        rewards = np.array([rollout.tokens.count(wanted) for rollout in rollouts])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        samples = [sample for rollout in rollouts for sample in rollout.samples]
        chosen = np.eye(len(head))[[sample.id for sample in samples]]
        inputs = head_inputs(client, rollouts)
        logprobs = log_softmax(inputs @ weights["head.weight"].T)
        # If the trainer and the pool have the same policy, they agree on each token's logprob.
        gap = np.abs((chosen * logprobs).sum(1) - [sample.logprob for sample in samples]).max()
        print(f"step {step}: weights {first.fingerprint}, reward {rewards.mean():.2f}, logprob gap {gap:.4f}")

        token_advantages = np.repeat(advantages, [len(rollout.samples) for rollout in rollouts])
        head += LEARNING_RATE * ((chosen - np.exp(logprobs)).T * token_advantages) @ inputs / len(samples)
