"""Where gradients come from: DDP's hook, a way around that, and FSDP2."""
