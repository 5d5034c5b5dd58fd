"""Methods that leave gradients on their ranks, and exchange around the optimizer's step."""
