"""What all frameworks share. It imports none of them, except PyTorch for Gloo between hosts."""
