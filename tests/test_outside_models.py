"""Other people's models get the right figure or a refusal, and their code is kept apart."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import read_all, read_tables

import proxygen
from proxygen.errors import Refused

PGD = {"attack": "pgd", "attack_steps": 5, "eps": "1/8", "count": 101, "batch_size": 50}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def wrap(model, expression, result="Net()"):
    """A model of someone else's, whose `inner` has our weights and nothing else of ours."""
    write(
        "w.py",
        f"""
import proxygen, torch, types
class Net(torch.nn.Module):
    def __init__(self, names=None):
        super().__init__()
        self.inner, self.class_names = proxygen.load_classifier({str(model)!r}).network, names
    def forward(self, x):
        z = self.inner((x - 0.5) / 0.25)
        return {expression}
def load(): return {result}
""",
    )
    return "w.py:load"


def verdicts(model, data, out, **settings):
    proxygen.evaluate(model=model, data=data, out=out, **PGD | settings)
    return read_tables(Path(out))["broken_by"]


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("z.sigmoid()", "Net()"),
        ("torch.nn.Sigmoid()(z + 40)", "Net()"),
        ("z.softmax(1).squeeze()", "Net()"),
        ("z.log_softmax(1)", "Net()"),
        ("{'features': x, 'logits': z}", "Net()"),
        ("types.SimpleNamespace(logits=z)", "Net()"),
        ("z.squeeze()", "Net()"),
        ("z[:, :, None, None]", "Net()"),
        ("z", "torch.nn.DataParallel(Net())"),
        ("z.flip(1)", "torch.nn.DataParallel(Net(list('9876543210')))"),
        ("torch.ops.aten.sigmoid.default(z - 20)", "Net()"),
    ],
)
def test_the_same_predictions_get_the_same_verdicts(expression, result, robust, digits):
    assert verdicts(wrap(robust, expression, result), digits, "a") == verdicts(robust, digits, "b")


@pytest.mark.parametrize(
    ("expression", "result", "words"),
    [
        ("torch.ops.aten.sigmoid.default(z + 40)", "Net()", "round to 0 or 1"),
        ("{'a': z, 'b': z}", "Net()", "returns a, b, and no `logits`"),
        ("z.argmax(1)", "Net()", "one logit a class"),
        ("z.flip(1)", "Net()", "another order"),
        ("z[:, [0, 1, 2, 3, 4, 5, 6, 8, 7, 9]]", "Net()", "another order: it answers [78] for"),
    ],
)
def test_a_figure_that_would_be_wrong_is_refused(expression, result, words, robust, digits):
    with pytest.raises(Refused, match=words):
        proxygen.evaluate(model=wrap(robust, expression, result), data=digits, out="out", **PGD)
    assert not Path("out").exists()


@pytest.mark.parametrize("attack", ["pgd", "quick", "autoattack"])
def test_nan_that_only_an_attack_meets_is_refused(attack, robust, digits):
    off_grid = "((x * 255 - (x * 255).round()).abs().amax((1, 2, 3)) > 0.01)[:, None]"
    root = "(0 * x.sum((1, 2, 3))[:, None] + 1 - " + off_grid + ".float()).sqrt()"
    with pytest.raises(Refused, match="NaN or infinity in its gradients"):
        proxygen.evaluate(
            model=wrap(robust, f"z + {root}"), data=digits, attack=attack, eps="1/8", count=4
        )


def test_one_score_is_two_classes(robust, digits):
    pixels, labels = read_all(digits / "test")
    rows = np.isin(labels, [0, 1])
    np.savez("d.npz", image=pixels[rows], label=np.array(labels)[rows])
    two = verdicts(wrap(robust, "z[:, :2]"), "d.npz", "a", eps=0.3)
    assert verdicts(wrap(robust, "(z[:, 1] - z[:, 0]).sigmoid()"), "d.npz", "b", eps=0.3) == two
    assert None in two and "pgd-5" in two


@pytest.mark.parametrize("own", [True, False])
def test_a_test_set_with_some_classes_is_judged_among_all(own, robust, digits):
    pixels, labels = read_all(digits / "test")
    rows = np.flatnonzero(np.isin(labels, [3, 5, 8]))
    np.savez("d.npz", image=pixels[rows], label=np.array(labels)[rows])
    settings = {"attack": "fgsm", "count": 797}
    whole = verdicts(robust, digits, "a", **settings)
    model = robust if own else wrap(robust, "z")
    assert verdicts(model, "d.npz", "b", **settings) == [whole[row] for row in rows]


def test_some_named_classes_need_a_model_that_names_its_own(robust, digits):
    np.savez("d.npz", image=read_all(digits / "test")[0][:4], label=["cat", "dog"] * 2)
    with pytest.raises(Refused, match="nothing says which of the 10"):
        proxygen.evaluate(model=wrap(robust, "z"), data="d.npz", **PGD)


def constant(folder, answer):
    """As research code is: a package, a bare module, an import in a function, and a data file."""
    write(f"{folder}/settings.txt", "0")
    write(f"{folder}/late.py", f"ANSWER = {answer}\n")
    write(f"{folder}/utils/__init__.py", "from .scale import SCALE\n")
    write(f"{folder}/utils/scale.py", f"SCALE = {answer}\n")
    write(
        f"{folder}/model.py",
        """
import pathlib, torch, utils
OFFSET = int(pathlib.Path(__file__).with_name("settings.txt").read_text())
class Net(torch.nn.Module):
    def forward(self, x):
        from late import ANSWER
        return 0 * x.mean((1, 2, 3))[:, None] + utils.SCALE * torch.eye(10)[ANSWER + OFFSET]
""",
    )
    write(f"{folder}/load.py", "from model import Net\ndef load(): return Net()\n")
    return f"{folder}/load.py:load"


@pytest.mark.parametrize("compile", [False, True])
def test_two_plugins_and_their_caller_each_keep_their_own_modules(compile, digits, monkeypatch):
    from proxygen import backend

    # Tracing is what confuses modules of one name, and needs no C++ compiler.
    monkeypatch.setattr(backend, "_compiled", lambda each: torch.compile(each, backend="eager"))
    monkeypatch.setitem(sys.modules, "model", callers := object())
    path = list(sys.path)
    proxygen.label(
        images=digits, classifier=[constant("a", 3), constant("b", 7)], compile=compile, out="l"
    )
    table = read_tables(Path("l"))
    assert table["predictions"][0] == [3, 7]
    assert table["confidences"][0] == pytest.approx(
        [1 / (1 + 9 * np.exp(-n)) for n in (3, 7)], 1e-3
    )
    assert sys.modules["model"] is callers and "utils" not in sys.modules and sys.path == path


def test_a_plugin_may_extend_its_path_and_unpickle_its_classes():
    for name, answer in ("a", 3), ("b", 7):
        constant(f"theirs/{name}", answer)
        write(
            f"{name}.py",
            f"import pickle, sys\nsys.path.append('theirs/{name}')\nfrom model import Net\n"
            "def load(): return pickle.loads(pickle.dumps(Net()))",
        )
    models = [proxygen.load_classifier(f"{name}.py:load") for name in "ab"]
    assert [int(model(torch.zeros(1, 1, 8, 8)).argmax()) for model in models] == [3, 7]


@pytest.mark.parametrize("file", ["settings.txt", "late.py", "utils/scale.py"])
def test_an_edit_beside_a_plugin_makes_it_another_classifier(file, digits):
    def label():
        proxygen.label(images=digits, classifier="a/load.py:load", out="l")

    constant("a", 3)
    label()
    write("a/unrelated.py", "")
    label()
    write(f"a/{file}", Path(f"a/{file}").read_text().replace("3", "5").replace("0", "1"))
    with pytest.raises(Refused, match="neighbours"):
        label()


def test_an_edit_beside_a_method_makes_it_another_method(digits):
    write("weights.py", "WEIGHT = 1\n")
    write(
        "mine.py",
        "import proxygen\nclass Mine(proxygen.Method):\n"
        "    def loss(self, learner, batch, images):\n"
        "        import weights\n        return weights.WEIGHT * learner.loss(images, batch)\n",
    )
    for _ in range(2):
        proxygen.train(real=digits, method="mine.py:Mine", steps=2, out="m")
    write("weights.py", "WEIGHT = 2\n")
    with pytest.raises(Refused, match="neighbours"):
        proxygen.train(real=digits, method="mine.py:Mine", steps=2, out="m")
