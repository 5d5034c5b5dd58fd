"""Notice a script that all-reduces its gradients itself, and tell it what to change."""
