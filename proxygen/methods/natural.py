from proxygen.methods.method import Method


class Natural(Method):
    """Cross-entropy on clean images."""

    name = "natural"
    adversarial = False
