"""The stored target, and ways of running and editing checkpoints."""

import json
import shutil
from functools import cache
from pathlib import Path

import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file

from specloop import MTP, Chain, DFlash, DFlash2, DraftTree, DSpark, Eagle3, Level, Target
from specloop.drafters.batch import TrainingBatch
from specloop.drafters.dflash.head import fill_blocks
from specloop.drafters.recurrent import unroll
from tests.drafters.test_learned import as_dense

FIXTURES = Path(__file__).parent / "fixtures"
DRAFTERS = {"eagle3": Eagle3, "dflash": DFlash, "mtp": MTP, "dspark": DSpark, "dflash2": DFlash2}
EAGLE3, EAGLE3_SPECULATORS = "format_1/eagle3.specforge", "format_1/eagle3.speculators"
DFLASH, DFLASH_SPECULATORS = "format_1/dflash.specforge", "format_1/dflash.speculators"
MODULES = "format_1/mtp.deepseek"
SAMPLES = [EAGLE3, EAGLE3_SPECULATORS, DFLASH, DFLASH_SPECULATORS, MODULES]
TOKENS = load_file(FIXTURES / "speculators_logits.safetensors")["tokens"]
DROP = object()


@cache
def stored_target():
    """A Llama of 8 layers, 8 wide, with 20 tokens."""
    return Target.from_pretrained(FIXTURES / "target", device="cpu")


def attached(folder, target=None, kind=None, **options):
    """`folder` is absolute, or a fixture. Its name starts with the kind of drafter."""
    drafter = DRAFTERS[kind or Path(folder).stem.partition(".")[0]](checkpoint=FIXTURES / folder, **options)
    drafter.attach(target or stored_target(), Chain(depth=1))
    return drafter


@torch.no_grad()
def unrolled_logits(drafter, tokens=TOKENS, features=None):
    """[rows, depths, draft vocabulary], from transformers' own hidden states."""
    head = drafter.head
    if features is None:
        states = drafter.target.model(tokens[None], output_hidden_states=True).hidden_states
        features = torch.cat([states[tap] for tap in head.taps], dim=-1)
    batch = TrainingBatch(tokens[None], features, tokens[None] > -1)
    if isinstance(drafter, DFlash):
        return block_logits(head, batch, torch.arange(len(tokens) - 1))
    return head.logits(torch.stack(list(unroll(head, batch, head.stages if head.stages > 1 else 4)), dim=2))[0]


def block_logits(head, batch, rows):
    """[rows, depths, vocabulary], given the true tokens before each; then a column of confidence, if it has that."""
    score, depths = head.scorer(fill_blocks(head, batch, rows[None])[0]), []
    true = torch.stack([batch.ahead(1 + depth)[0, rows] for depth in range(head.depth)], dim=1)
    for depth in range(head.depth):
        chain = DraftTree.from_chain(true[:, 0], true[:, 1 : depth + 1])
        depths.append(as_dense(score(Level(chain, slice(depth, depth + 1), depth, rows >= 0)), head.config.vocab_size))
    return torch.cat(depths, dim=1)


def config_of(folder):
    return json.loads((FIXTURES / folder / "config.json").read_text())


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(FIXTURES / folder / "model.safetensors").items()}


def edited(folder, parent, config=None, tensors=None, *, foreign=False):
    """A copy, with dotted config keys and tensors set or dropped. A foreign one is as another trainer wrote it."""
    copy = parent / str(len(list(parent.iterdir()))) / Path(folder).name
    shutil.copytree(FIXTURES / folder, copy)
    keys = config_of(folder)
    if foreign:
        del keys["specloop"]
    for path, value in (config or {}).items():
        outer, _, key = path.rpartition(".")
        inner = keys.setdefault(outer, {}) if outer else keys
        if value is DROP:
            del inner[key]
        else:
            inner[key] = value
    (copy / "config.json").write_text(json.dumps(keys))
    if tensors:
        merged = tensors_of(folder) | tensors
        save_file({name: t.clone() for name, t in merged.items() if t is not DROP}, copy / "model.safetensors")
    return copy


def serve_as_hub(monkeypatch, folder, repository, commit):
    """Returns the list of (file, revision) that were asked for."""
    snapshot, asked = shutil.copytree(folder, folder.parent / "snapshots" / commit), []

    def download(repo_id, filename, *, revision):
        if repo_id != repository:
            raise OSError("404 Client Error.\nRepository Not Found")
        asked.append((filename, revision))
        if not (snapshot / filename).exists():
            raise EntryNotFoundError(filename)
        return str(snapshot / filename)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return asked
