"""torch's format from before its zip files, as torch itself writes it."""

import io
import pickle
import struct

import pytest
import torch
from torch import nn

from proxygen.classifiers.state_dicts import read_weights
from proxygen.errors import Refused
from proxygen.pickles import TensorUnpickler, read_unzipped


def unzipped(value):
    torch.save(value, content := io.BytesIO(), _use_new_zipfile_serialization=False)
    return content.getvalue()


@pytest.mark.parametrize(
    "name",
    "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split(),  # noqa: SIM905
)
def test_tensors_come_back_as_they_were_saved(name):
    whole = (3 * torch.rand(4, 5, 6)).floor().to(getattr(torch, name))
    saved = [whole, whole.mT, whole[1:, 2], whole[0, 0, 1].clone(), whole[:0].clone()]
    from_file = read_unzipped(io.BytesIO(unzipped(saved)))
    from_pickle = TensorUnpickler(io.BytesIO(pickle.dumps(saved))).load()
    torch.testing.assert_close([from_file, from_pickle], [saved, saved], atol=0, rtol=0)


def test_an_old_checkpoint_gives_its_weights_and_any_part_of_it_is_refused(tmp_path):
    model, file = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), tmp_path / "old.pt"
    content = unzipped({"epoch": 3, "state_dict": model.state_dict()})
    file.write_bytes(content)
    torch.testing.assert_close(read_weights(file, "old.pt"), dict(model.state_dict()))
    for length in range(0, len(content), 3):
        file.write_bytes(content[:length])
        with pytest.raises(Refused, match="Give a file of a state_dict"):
            read_weights(file, "old.pt")


def test_an_old_checkpoint_runs_nothing(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    (tmp_path / "old.pt").write_bytes(unzipped({"weight": Writes()}))
    with pytest.raises(Refused, match=r"calls _?io.open, which proxygen will not run"):
        read_weights(tmp_path / "old.pt", "old.pt")
    assert not (tmp_path / "written").exists()


def test_a_storage_cannot_claim_more_than_its_file():
    content = unzipped(torch.zeros(70_000))
    claim = content.replace(b"J" + struct.pack("<i", 70_000), b"J" + struct.pack("<i", 2**30), 1)
    with pytest.raises(ValueError, match="claims more"):
        read_unzipped(io.BytesIO(claim))
