"""An attack made for `--arch strokes`, whose threshold could mislead one that moves pixels.

    python -m benchmarks.past_threshold RUN/model-test --model RUN/model --data RUN/real

The threshold rises with each pixel, so the ball maps onto a box of its outputs. This searches that
box, towards each wrong class, and maps what it finds back to pixels for the whole model to judge.
It takes the test images that withstood the evaluation in the first folder, at its L∞ radius.
"""

import argparse
from pathlib import Path

import torch
from torch.nn import functional

import proxygen
from proxygen.attacks.pgd import input_gradient
from proxygen.backend import to_images
from proxygen.evaluation.gain import Verdicts
from proxygen.evaluation.scoring import images_to_score
from proxygen.store.folder import Folder


def broken(model, clean, labels, eps, steps, targets=None):
    """Which images it breaks. `targets` limits it to so many of the likeliest wrong classes."""
    darkest, lightest = (clean - eps).clamp(min=0), (clean + eps).clamp(max=1)
    threshold, rest = model.network[0], model.network[1:]
    low, high = (threshold(model.inputs(each)) for each in (darkest, lightest))
    with torch.no_grad():
        logits = model(clean)
    found = logits.argmax(dim=1) != labels
    wrong = logits.scatter(1, labels[:, None], -torch.inf).argsort(descending=True)[:, :-1]
    for target in wrong.T[:targets]:
        rows = (~found).nonzero()[:, 0]
        values = _most_like(rest, low[rows], high[rows], labels[rows], target[rows], steps)
        images = _pixels_for(values, model, darkest[rows], lightest[rows])
        with torch.no_grad():
            found[rows] = model(images).argmax(dim=1) != labels[rows]
    return found


def _most_like(network, low, high, labels, targets, steps):
    """Signed steps with momentum, which shrink from the box's width to nothing."""

    def lead(logits):
        return (logits.gather(1, targets[:, None]) - logits.gather(1, labels[:, None]))[:, 0]

    values = best = low.lerp(high, torch.rand_like(low))
    best_lead, direction = torch.full([len(low)], -torch.inf), 0
    for step in range(steps + 1):
        gradient, logits = input_gradient(network, values, lead)
        best = values.where((lead(logits) > best_lead)[:, None, None, None], best)
        best_lead = best_lead.maximum(lead(logits))
        direction = direction / 2 + gradient
        size = (1 - step / steps) ** 2 * (high - low)
        values = (values + size * direction.sign()).clamp(low, high)
    return best


def _pixels_for(values, model, darkest, lightest):
    """By bisection, so that they lie in the ball whatever the threshold's shape."""
    height, width = darkest.shape[2:]
    for _ in range(24):
        middle = (darkest + lightest) / 2
        excess = model.network[0](model.inputs(middle)) - values
        too_light = functional.pixel_shuffle(excess, 2)[:, :, :height, :width] > 0
        darkest, lightest = darkest.where(too_light, middle), middle.where(too_light, lightest)
    return darkest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("evaluation", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--steps", type=int, default=40, help="towards each class")
    parser.add_argument("--targets", type=int, help="only so many of the likeliest wrong classes")
    options = parser.parse_args()
    torch.manual_seed(0)

    model = proxygen.load_classifier(options.model).requires_grad_(False)
    model.to(memory_format=torch.channels_last)
    summary, _, robust = Verdicts.of(Folder.open(options.evaluation))
    pixels, labels = images_to_score(model, options.data).images.read(robust.nonzero()[0])
    images, labels = to_images(torch.from_numpy(pixels)), torch.from_numpy(labels)
    lost = sum(
        int(broken(model, *batch, summary["eps"], options.steps, options.targets).sum())
        for batch in zip(images.split(200), labels.split(200), strict=True)
    )
    print(f"Of {len(robust):,} images, {robust.mean():.2%} withstood {summary['suite']}.")
    print(f"This breaks {lost:,} more, which leaves {(robust.sum() - lost) / len(robust):.2%}.")


if __name__ == "__main__":
    main()
