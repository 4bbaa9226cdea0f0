import pytest
import torch
from safetensors.torch import load_file, save_file

import specloop
from specloop import SpecloopError, Target
from tests.models import reference, tiny_model, tokens_of


@pytest.fixture
def folder(tmp_path):
    tiny_model(dtype=torch.bfloat16).save_pretrained(tmp_path)
    return tmp_path


def test_a_folder_loads_in_fp32_on_a_cpu_and_takes_ids_without_a_tokenizer(folder):
    target = Target.from_pretrained(folder, device="cpu")
    assert target.dtype == torch.float32
    engine = specloop.Engine(target)
    assert tokens_of(engine.generate([[1, 2]], max_new_tokens=6)) == [reference(target.model, [1, 2], 6)]
    with pytest.raises(SpecloopError, match=r"prompt 0: .* has no tokenizer"):
        engine.generate(["text"])


def test_dummy_weights_read_no_file_repeat_and_leave_the_global_seed_alone(folder):
    (folder / "model.safetensors").unlink()
    state = torch.get_rng_state()
    first, second = (Target.from_pretrained(folder, load_format="dummy", device="cpu") for _ in range(2))
    assert torch.equal(first.model.lm_head.weight, second.model.lm_head.weight)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_missing_tensor_is_named_and_never_left_random(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "other", metadata={"format": "pt"})
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(SpecloopError, match=r"model\.norm\.weight"):
        Target.from_pretrained(folder)


def test_a_damaged_file_is_refused(folder):
    (folder / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(SpecloopError, match="cannot load"):
        Target.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("/no/such/model", {}, "no folder or reachable hub model is named '/no/such/model'"),
        ("tiny", dict(dtype="float8"), "dtype must be one of"),
        ("tiny", dict(device="cuda:99"), "cuda:99 was asked for"),
        ("tiny", dict(device="gpu"), "device must be one of auto, cpu, cuda"),
        ("tiny", dict(load_format="dumy"), "Did you mean 'dummy'"),
    ],
)
def test_bad_settings_are_named(name, options, message):
    with pytest.raises(SpecloopError, match=message):
        Target.from_pretrained(name, **options)


def test_a_wrapped_model_finds_its_tokenizer_and_a_chat_gets_the_templates_ids(tmp_path):
    tiny = Target.from_pretrained("tiny", device="cpu")
    tiny.model.save_pretrained(tmp_path)
    tiny.tokenizer.save_pretrained(tmp_path)
    chat = [{"role": "user", "content": "héllo"}]
    engine = specloop.Engine(Target(type(tiny.model).from_pretrained(tmp_path)))
    as_chat, as_text = engine.generate([chat, "héllo"], max_new_tokens=1)
    assert as_chat.prompt_ids == tiny.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert tiny.tokenizer.decode(as_text.prompt_ids) == "héllo"


def test_no_kernel_from_the_hub_replaces_a_layer(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    assert not Target.from_pretrained(tmp_path, matmul="torch").held_model.use_kernels
