"""What each of `assess`'s measures is called, and how to read it."""

from typing import Any

READINGS = {
    "conditional_wasserstein": (
        "Conditional Wasserstein distance",
        "Bounds the robustness lost to the shift. Read it against what real images score.",
    ),
    "arc": ("ARC", "Lower is better: 0 if no robust discriminator can tell the two apart."),
    "feature_frechet": ("Feature Fréchet distance", "Lower is better. It is not FID."),
    "precision": ("Precision", "The share of synthetic images that lie among real ones."),
    "recall": ("Recall", "The share of real images that lie among synthetic ones."),
    "copy_rate": (
        "Copies of training images",
        "Well above real, the generator has memorised.",
    ),
    "test_copy_rate": (
        "Copies of test images",
        "Well above real, test accuracy is flattered.",
    ),
    "average_robustness": (
        "Average robustness on real images",
        "The mean distance to a mistake: the sum of the next three.",
    ),
    "empirical_robustness": (
        "Empirical robustness",
        "The same on the synthetic images it trained on.",
    ),
    "generalisation_penalty": (
        "Generalisation penalty",
        "If well below 0, more synthetic images would help.",
    ),
    "distribution_shift_penalty": (
        "Distribution-shift penalty",
        "If well below 0, a better generator would help. The Wasserstein distance bounds it.",
    ),
}


def measure_rows(measures: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Title, value, interval, floor, sample size and reading."""
    return [
        [
            title,
            f"{each['value']:.4g}",
            "{:.3g} to {:.3g}".format(*each["interval"]),
            "" if each["floor"] is None else f"{each['floor']:.4g}",
            f"{each['count']:,}",
            reading,
        ]
        for key, (title, reading) in READINGS.items()
        if (each := measures.get(key))
    ]
