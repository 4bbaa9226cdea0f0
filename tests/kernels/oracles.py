"""Each op's definition in plain Python, one request at a time. Nothing here shares code with the package."""

import math
from collections import Counter

import torch


def path_to(node, parents):
    path = [node]
    while parents[path[0]] >= 0:
        path.insert(0, parents[path[0]])
    return path


def padded(values, size):
    return values + [-1] * (size - len(values))


def ancestry(parents):
    """Depths, and each node's mask as signed 64-bit words."""
    paths = [path_to(node, parents) for node in range(len(parents))]
    size = 8 * math.ceil(len(parents) / 64)
    masks = [sum(1 << node for node in path).to_bytes(size, "little") for path in paths]
    words = [[int.from_bytes(mask[at : at + 8], "little", signed=True) for at in range(0, size, 8)] for mask in masks]
    return [len(path) - 1 for path in paths], words


def walk(choices, tokens, parents):
    accepted = {0: [0]} if tokens[0] >= 0 else {}
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        if parent in accepted and token >= 0 and token == choices[parent]:
            accepted[node] = [*accepted[parent], node]
    path = max(accepted.values(), key=len, default=[])
    emitted = [tokens[node] for node in path[1:]] + [choices[node] for node in path[-1:]]
    return padded(path, len(tokens)), padded(emitted, len(tokens)), len(path)


def assert_verdict(verdict, choices, tokens, parents):
    expected = [walk(*request) for request in zip(choices, tokens.tolist(), parents.tolist(), strict=True)]
    assert by_request(verdict) == expected


def philox(counter, key):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * c0, 2**32)
        high1, low1 = divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [c0, c1, c2, c3]


def gumbel_of(word):
    u = min(torch.tensor(word, dtype=torch.int64).float().add(0.5).item() / 2**32, 1 - 2**-24)
    return -math.log(-math.log1p(-u))


def gumbel(stream, position, token, step=0, purpose=0):
    counter = [field % 2**32 for field in (token // 4, position, step, purpose)]
    return gumbel_of(philox(counter, (stream % 2**32, (stream >> 32) % 2**32))[token % 4])


def choose(row, temperature=0.0, stream=0, position=0, threshold=-math.inf):
    if any(math.isnan(x) for x in row) or not math.isfinite(max(row)):
        return -1
    if temperature > 0:
        row = [
            x / temperature + gumbel(stream, position, v) if x >= threshold else -math.inf for v, x in enumerate(row)
        ]
    return row.index(max(row))


def choices(logits, params=None, positions=None, thresholds=None):
    """`choose` over [B, N, V]."""

    def settings(b, n):
        if params is None:
            return ()
        threshold = -math.inf if thresholds is None else thresholds[b, n].item()
        return params.temperature[b].item(), params.stream[b].item(), positions[b, n].item(), threshold

    return [[choose(row, *settings(b, n)) for n, row in enumerate(rows)] for b, rows in enumerate(logits.tolist())]


def kept_by_transformers(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """bool [V]: what transformers' processors keep in float64, and whatever ties with that."""
    from transformers.generation import logits_process as hf

    processors = [hf.TemperatureLogitsWarper(temperature)]
    processors += [hf.TopKLogitsWarper(top_k)] if top_k else []
    processors += [hf.TopPLogitsWarper(top_p)] if top_p < 1 else []
    processors += [hf.MinPLogitsWarper(min_p)] if min_p else []
    scores = row.double()[None]
    for processor in processors:
        scores = processor(None, scores)
    return row >= row[scores[0].isfinite()].min()


def penalised(row, prompt, output, repetition, presence, frequency):
    from transformers.generation.logits_process import RepetitionPenaltyLogitsProcessor

    text = torch.tensor([prompt + output], dtype=torch.int64)
    row = RepetitionPenaltyLogitsProcessor(repetition)(text, row.double()[None].clone())[0]
    for token, count in Counter(output).items():
        row[token] -= presence + count * frequency
    return row


def ngram(history, *, min_ngram, max_ngram, depth, matches=1, pick="earliest"):
    found = []
    for n in range(max_ngram, min_ngram - 1, -1):
        starts = [at for at in range(n, len(history)) if history[at - n : at] == history[-n:] and at not in found]
        found += starts if pick == "earliest" else starts[::-1]
    guesses = [history[at : at + depth] for at in found] + [[]] * matches
    return [padded(guess, depth) for guess in guesses[:matches]]


def compacted(pool, offsets, starts, paths):
    result = pool.clone()
    for offset, start, path in zip(offsets, starts, paths, strict=True):
        for k, node in enumerate(path):
            result[:, :, offset + start + k] = pool[:, :, offset + start + node]
    return result


def softmax(row, temperature=1.0, threshold=-math.inf):
    best = max(row)
    weights = [math.exp((x - best) / temperature) if x >= threshold else 0.0 for x in row]
    total = sum(weights)
    return [weight / total for weight in weights]


def uniform(stream, position, step, node):
    word = philox([node, position, step, 1], (stream % 2**32, (stream >> 32) % 2**32))[0]
    return (word + 0.5) / 2**32


def proposals(node, tokens, parents, draft, replacement, vocab):
    """Each child of `node` with the q that it was drawn from."""
    row = list(draft[node]) if draft else None
    for child in (child for child, parent in enumerate(parents) if parent == node):
        yield child, softmax(row) if row else [float(v == tokens[child]) for v in range(vocab)]
        if row and not replacement:
            row[tokens[child]] = -math.inf


def excess(w, r, q):
    """max(w r - q, 0) normalised, and its sum."""
    rest = [max(w * a - b, 0.0) for a, b in zip(r, q, strict=True)]
    total = sum(rest)
    return [x / (total or 1) for x in rest], total


def rejection(p, children, tokens, u, node=0):
    """The three ratio rules give the last accepted node and the distribution of the next token."""
    r = p[node]
    for child, q in children(node):
        if u[child] * q[tokens[child]] < r[tokens[child]]:
            return rejection(p, children, tokens, u, child)
        r, _ = excess(1, r, q)
    return node, r


def block(p, children, tokens, u):
    node, w, kept = 0, 1.0, None
    while first := next(children(node), None):
        child, q = first
        r, total = excess(w, p[node], q)
        if w == 1 or u[node] < total / (total + 1 - w):
            kept = node, r
        node, w = child, min(1.0, w * p[node][tokens[child]] / q[tokens[child]])
    return (node, p[node]) if u[node] < w else kept


def traversal(p, children, tokens, u, node=0, w=1.0):
    r = p[node]
    for child, q in children(node):
        if found := traversal(p, children, tokens, u, child, min(1.0, w * r[tokens[child]] / q[tokens[child]])):
            return found
        r, total = excess(w, r, q)
        w = total / (total + 1 - w) if w < 1 else w
    return (node, r) if u[node] < w else None


def typical(p, token, *, epsilon, delta):
    entropy = -sum(x * math.log(x) for x in p if x)
    return p[token] > min(epsilon, delta * math.exp(-entropy))


def relaxed(p, token, *, top_k, delta):
    return p[token] > 0 and p[token] >= max(sorted(p)[-min(top_k, len(p))], max(p) - delta)


def verdict(last, bonus, tokens, parents):
    path = path_to(last, parents)
    emitted = [tokens[node] for node in path[1:]] + [bonus]
    return padded(path, len(tokens)), padded(emitted, len(tokens)), len(path)


def by_request(verdict):
    assert all(part.dtype == torch.int64 for part in verdict)
    return list(zip(*(part.tolist() for part in verdict), strict=True))
