"""A classifier as a `torch.export` program, which runs with torch alone."""

from pathlib import Path

import torch

from proxygen.classifiers.classifier import Classifier
from proxygen.errors import Refused


def write_program(model: Classifier, path: Path) -> None:
    if model.shape is None:
        raise Refused(
            f"{model.name} does not state its image size. Export a folder that proxygen wrote."
        )
    example = torch.zeros(2, *model.shape)
    program = torch.export.export(
        model.requires_grad_(False), (example,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    # These would be saved as a pickle, and these would hold this machine's paths.
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with path.open("wb") as file:
        torch.export.save(program, file)
