"""One file a training method. A method computes gradients, and the loop owns everything else."""
