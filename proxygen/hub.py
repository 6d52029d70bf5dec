"""Models by Hugging Face id, from the cache if they are there."""

from pathlib import Path

from huggingface_hub import snapshot_download

from proxygen.errors import Refused


def fetch(repository: str) -> Path:
    """A local folder with the model's JSON and safetensors files. `id@revision` pins a revision.

    The cache comes first, so that a node needs no network and a job's model cannot change midway.
    """
    name, _, revision = repository.partition("@")

    def snapshot(*, offline: bool) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision or None,
                allow_patterns=["*.json", "*.safetensors"],
                local_files_only=offline,
            )
        )

    try:
        cached = snapshot(offline=True)
        if any(cached.rglob("*.safetensors")) and any(cached.rglob("config.json")):
            return cached
    except (OSError, ValueError):
        pass
    try:
        return snapshot(offline=False)
    except Exception as error:  # the client's errors share no narrower base
        reason = str(error).strip().splitlines()[0]
        raise Refused(
            f"{repository} is not a folder here, and cannot be fetched from the Hub ({reason}). "
            "Check the name; on a machine with no network, give a folder."
        ) from None
