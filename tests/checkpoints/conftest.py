import pytest


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def download(repo_id, *_args, **_options):
        pytest.fail(f"asked the hub for {repo_id}")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
